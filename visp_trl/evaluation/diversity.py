"""Metrics of a set of completions as a whole: their variety, and the mean reward and length of samples."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from visp_trl.data.text import ngrams, words
from visp_trl.evaluation.statistics import MetricStats, Values, defined, mean
from visp_trl.generation.completions import Completions


def distinct_n(texts: Sequence[str], n: int) -> float:
    """Distinct word n-grams over all of them, or NaN if there are none. It falls as the set grows."""
    grams = [gram for text in texts for gram in ngrams(words(text), n)]
    return len(set(grams)) / len(grams) if grams else math.nan


def commonest_opening(texts: Sequence[str]) -> float:
    """The share of completions that start with the commonest first three words."""
    return max(Counter(" ".join(words(text)[:3]) for text in texts).values()) / len(texts)


def variety(texts: Sequence[str]) -> Values:
    """How varied the completions are. There is no interval, since a resample repeats some of them."""
    return {f"distinct_{n}": distinct_n(texts, n) for n in (1, 2)} | {"commonest_opening": commonest_opening(texts)}


def variety_statistics(texts: Sequence[str]) -> dict[str, MetricStats]:
    """What `variety` gives, as statistics from which one completion may be left out. They suit no bootstrap."""
    openings = [" ".join(words(text)[:3]) for text in texts]
    ((commonest, _),) = Counter(openings).most_common(1)
    distinct = {f"distinct_{n}": _distinct_statistics([list(ngrams(words(text), n)) for text in texts]) for n in (1, 2)}
    return distinct | {"commonest_opening": mean([opening == commonest for opening in openings])}


def _distinct_statistics(grams: Sequence[Sequence[object]]) -> MetricStats:
    """Without one completion, the set loses just the n-grams that no other has."""
    holders = Counter(gram for its_grams in grams for gram in set(its_grams))
    alone = [sum(holders[gram] == 1 for gram in set(its_grams)) for its_grams in grams]
    shared, statistics = len(holders) - sum(alone), np.column_stack([alone, list(map(len, grams))]).astype(float)
    return MetricStats(statistics, lambda sums: (shared + sums[..., 0]) / np.where(sums[..., 1], sums[..., 1], np.nan))


def sample_metrics(samples: Completions, rewards: Sequence[float | None]) -> Values:
    """The mean reward, the variety and the mean length in tokens of one sample for each row."""
    values = {}
    if known := [reward for reward in rewards if reward is not None]:
        error = np.std(known) / np.sqrt(max(len(known) - 1, 1))
        values = {"reward": float(np.mean(known)), "reward_standard_error": float(error)}
    values |= {"distinct_2": distinct_n(samples.texts, 2), "commonest_opening": commonest_opening(samples.texts)}
    return defined(values | {"length": float(np.mean([len(ids) for ids in samples.ids]))})
