"""Rewards that read a completion's words, and need no model."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from visp_trl.data.controls import WORD_RANGES
from visp_trl.data.tables.cells import as_text
from visp_trl.data.text import ngrams, words
from visp_trl.errors import UserError
from visp_trl.scoring.calling import also_for_trl
from visp_trl.scoring.reward import Reads, RuleReward
from visp_trl.settings.reward_options import ColumnOptions, LengthOptions

NgramCounts = list[Counter[tuple[str, ...]]]
"""A text's n-grams, for each of `_NGRAM_SIZES`."""

_NGRAM_SIZES = (1, 2, 3, 4)
_WORDS_IN_A_PHRASE = 3
_WORDS_FOR_FULL_PENALTY = 10
_CIDER_SIGMA = 6


class Coverage(RuleReward):
    """The share of a column's words that the completion holds."""

    kind = "coverage"
    options_class = ColumnOptions

    def __init__(self, column: str = "target") -> None:
        self.column, self.reads = column, Reads(required=frozenset([column]))

    @also_for_trl
    def __call__(self, completions: list[str], **columns: Any) -> list[float]:
        targets = [set(words(as_text(cell))) for cell in columns.get(self.column, ()) if as_text(cell)]
        if len(targets) < len(completions):
            raise UserError(f"The reward `coverage` needs a `{self.column}` in every row.")
        pairs = zip(completions, targets, strict=True)
        return [len(wanted & set(words(text))) / max(len(wanted), 1) for text, wanted in pairs]


class LengthFit(RuleReward):
    """Minus a tenth for each word by which a completion misses the options' limits, or its prompt's, down to -1."""

    kind = "length_fit"
    options_class = LengthOptions

    def __init__(self, min_words: int | None = None, max_words: int | None = None) -> None:
        if max_words is not None and (min_words or 0) > max_words:
            raise UserError("The option `min_words` of `length_fit` is above its `max_words`. Swap them.")
        self.min_words, self.max_words = min_words, max_words

    @also_for_trl
    def __call__(self, completions: list[str], asked_length: Sequence[str | None] = (), **_: Any) -> list[float]:
        scores = []
        for text, asked in zip(completions, asked_length or [None] * len(completions), strict=True):
            count = len(words(text))
            fewest, most = WORD_RANGES.get(asked or "any", (count, count))
            fewest = fewest if self.min_words is None else self.min_words
            most = most if self.max_words is None else self.max_words
            scores.append(-min(max(fewest - count, count - most, 0) / _WORDS_FOR_FULL_PENALTY, 1))
        return scores


class Variety(RuleReward):
    """Penalises repetition, within a completion and across the batch.

    The score is minus the sum of two shares: that of the completion's word pairs which are repeats, and that of the
    batch's other examples which use its commonest three-word phrase.
    """

    kind = "variety"
    groups_by_image = True

    @also_for_trl
    def __call__(self, prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
        groups, word_lists = _groups(prompts, columns), [words(text) for text in completions]
        phrases = [set(ngrams(text, _WORDS_IN_A_PHRASE) or [tuple(text)]) for text in word_lists]
        users = Counter(phrase for group in groups for phrase in set().union(*(phrases[index] for index in group)))
        scores = []
        for text, used in zip(word_lists, phrases, strict=True):
            pairs = ngrams(text, 2)
            repeated = (len(pairs) - len(set(pairs))) / max(len(pairs), 1)
            stock = (max(users[phrase] for phrase in used) - 1) / max(len(groups) - 1, 1)
            scores.append(-repeated - stock)
        return scores


class Consensus(RuleReward):
    """A completion's mean n-gram F1 with the others for its example. Taking the highest is minimum Bayes risk."""

    kind = "consensus"
    groups_by_image = True

    @also_for_trl
    def __call__(self, prompts: list[str], completions: list[str], **columns: Any) -> list[float | None]:
        counts = [[Counter(ngrams(words(text), n)) for n in _NGRAM_SIZES] for text in completions]
        scores: list[float | None] = [None] * len(completions)
        for group in _groups(prompts, columns):
            for index in group if len(group) > 1 else ():
                others = (counts[other] for other in group if other != index)
                scores[index] = fmean(self.similarity(counts[index], other) for other in others)
        return scores

    def similarity(self, text: NgramCounts, other: NgramCounts) -> float:
        return fmean(2 * (a & b).total() / max(a.total() + b.total(), 1) for a, b in zip(text, other, strict=True))


class CiderConsensus(Consensus):
    """`consensus` by CIDEr-D's formula. It has no document frequencies, which would depend on the other examples."""

    kind = "cider_consensus"

    def similarity(self, text: NgramCounts, other: NgramCounts) -> float:
        cosine = fmean(
            sum(count * b[gram] for gram, count in (a & b).items())
            / (math.hypot(*a.values()) * math.hypot(*b.values()) or 1)
            for a, b in zip(text, other, strict=True)
        )
        return cosine * math.exp(-(((text[0].total() - other[0].total()) / _CIDER_SIGMA) ** 2) / 2)


def _groups(prompts: Sequence[str], columns: dict[str, Any]) -> list[list[int]]:
    """The indices of each example's completions. Two examples may share a prompt, but not an id or an image too."""
    blank = [None] * len(prompts)
    keys = zip(prompts, columns.get("id", blank), map(id, columns.get("images", blank)), strict=True)
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())
