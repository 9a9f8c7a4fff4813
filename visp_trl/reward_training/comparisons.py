"""Turn judgements into completions that are scored together, and the pairs among them."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from statistics import fmean
from typing import TypeVar

from visp_trl.data.rows import Row
from visp_trl.reward_training.holding_out import linked
from visp_trl.reward_training.reading import Judgement

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_MOST_COMPLETIONS = 32
_LONE_COMPLETIONS = 8


@dataclass(frozen=True)
class Comparison:
    """Completions that are scored in one pass, and which of them is better than which."""

    rows: list[Row]
    """Each completion as `text`, with its example's columns. All have one `split`."""
    pairs: list[tuple[int, int]]
    """The indices of a better completion and a worse one."""

    @property
    def split(self) -> str:
        return self.rows[0]["split"]

    @property
    def source(self) -> str | None:
        """The source of its completions, or None if they come from several."""
        sources = {row["source"] for row in self.rows}
        return sources.pop() if len(sources) == 1 else None


def compare(judgements: Sequence[Judgement], seed: int, groups: Sequence[int] | None = None) -> list[Comparison]:
    """Group judgements into comparisons.

    Ratings are compared within an example, whatever their source. Those that are alone on their example are compared
    with one another.

    Args:
        judgements: Each with its `split`.
        seed: Cuts a large group into parts.
        groups: A number for each judgement, shared by those that are not independent. By default, from `linked`.
    """
    by_example: dict[Hashable, list[Judgement]] = defaultdict(list)
    for index, (judgement, group) in enumerate(zip(judgements, groups or linked(judgements), strict=True)):
        example, is_pair = judgement.example | {"linked_group": group}, judgement.is_pair
        shares_a_prompt = judgement.about and (judgement.images or not is_pair)
        key = judgement.about if shares_a_prompt else index
        source = example["source"] if is_pair else None
        by_example[key, is_pair, example["split"], source].append(replace(judgement, example=example))
    rng, comparisons = random.Random(seed), []
    lone: dict[Hashable, list[tuple[Row, float]]] = defaultdict(list)
    for judged in by_example.values():
        if judged[0].is_pair:
            comparisons += [_of_pairs(part) for part in _random_parts(judged, _MOST_COMPLETIONS // 2, rng)]
        elif len(rated := _mean_ratings(judged)) > 1:
            comparisons += [_of_ratings(part) for part in _random_parts(rated, _MOST_COMPLETIONS, rng)]
        else:
            lone[judged[0].example["split"], judged[0].example["source"]] += rated
    for rated in lone.values():
        comparisons += [_of_ratings(part) for part in _random_parts(rated, _LONE_COMPLETIONS, rng)]
    if tied := sum(len(made.rows) for made in comparisons if not made.pairs):
        logger.warning("%d completions are left out, since none that they are compared with is better or worse.", tied)
    return [made for made in comparisons if made.pairs]


def _mean_ratings(judgements: Sequence[Judgement]) -> list[tuple[Row, float]]:
    ratings, sources = defaultdict(list), dict[str, str | None]()
    for judgement in judgements:
        for text, rating in judgement.completions:
            ratings[text].append(rating)
            sources.setdefault(text, judgement.example["source"])
    example = judgements[0].example
    return [(example | {"text": text, "source": sources[text]}, fmean(given)) for text, given in ratings.items()]


def _of_ratings(rated: Sequence[tuple[Row, float]]) -> Comparison:
    ratings = [round(rating, 9) for _, rating in rated]  # two means of equal ratings may differ in their last bit
    ordered_pairs = permutations(range(len(rated)), 2)
    pairs = [(better, worse) for better, worse in ordered_pairs if ratings[better] > ratings[worse]]
    return Comparison([row for row, _ in rated], pairs)


def _of_pairs(judgements: Sequence[Judgement]) -> Comparison:
    texts = list(dict.fromkeys(text for pair in judgements for text, _ in pair.completions))
    pairs = [(texts.index(pair.completions[0][0]), texts.index(pair.completions[1][0])) for pair in judgements]
    rows = [judgements[0].example | {"text": text} for text in texts]
    return Comparison(rows, [(better, worse) for better, worse in pairs if better != worse])


def _random_parts(items: list[Item], most: int, rng: random.Random) -> Iterator[list[Item]]:
    count = math.ceil(len(items) / most)
    mixed = rng.sample(items, len(items)) if count > 1 else items
    return (mixed[start::count] for start in range(count))


def rows_of(comparisons: Sequence[Comparison]) -> list[Row]:
    """The rows of all the comparisons, in order."""
    return [row for comparison in comparisons for row in comparison.rows]
