"""Turn judgements into comments that are scored together, and the pairs among them."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from statistics import fmean
from typing import TypeVar

from visp_trl.data.rows import Row
from visp_trl.jobs.fingerprints import with_image_hashes
from visp_trl.reward_training.holding_out import linked
from visp_trl.reward_training.reading import Judgement
from visp_trl.storage import digest

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_MOST_COMMENTS = 32
_LONE_COMMENTS = 8


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    """Each comment as `text`, with its post's columns. All have one `split`."""
    pairs: list[tuple[int, int]]
    """The places of a better comment and a worse one."""

    @property
    def split(self) -> str:
        return self.rows[0]["split"]

    @property
    def source(self) -> str | None:
        """None if its comments come from several."""
        sources = {row["source"] for row in self.rows}
        return sources.pop() if len(sources) == 1 else None


def compare(judgements: Sequence[Judgement], seed: int, groups: Sequence[int] | None = None) -> list[Comparison]:
    """Ratings are compared within a post, whatever their source. Those alone on theirs are compared with one another.

    `groups` has a number for each judgement, shared by those that are not independent.
    """
    by_post: dict[Hashable, list[Judgement]] = defaultdict(list)
    for index, (one, group) in enumerate(zip(judgements, groups or linked(judgements), strict=True)):
        shares_a_reading = one.about and (one.post.get("image") or not one.is_pair)
        key = one.about if shares_a_reading else index
        grouped = Judgement(one.post | {"linked_group": group}, one.comments, one.is_pair, one.about)
        by_post[key, one.is_pair, one.post["split"], one.post["source"] if one.is_pair else None].append(grouped)
    chance, comparisons = random.Random(seed), []
    lone: dict[Hashable, list[tuple[Row, float]]] = defaultdict(list)
    for own in by_post.values():
        if own[0].is_pair:
            comparisons += [_of_pairs(part) for part in _parts(own, _MOST_COMMENTS // 2, chance)]
        elif len(rated := _mean_ratings(own)) > 1:
            comparisons += [_of_ratings(part) for part in _parts(rated, _MOST_COMMENTS, chance)]
        else:
            lone[own[0].post["split"], own[0].post["source"]] += rated
    comparisons += [_of_ratings(part) for rated in lone.values() for part in _parts(rated, _LONE_COMMENTS, chance)]
    if tied := sum(len(one.rows) for one in comparisons if not one.pairs):
        logger.warning("%d comments are left out, since none that they are compared with is better or worse.", tied)
    return [one for one in comparisons if one.pairs]


def _mean_ratings(judgements: Sequence[Judgement]) -> list[tuple[Row, float]]:
    ratings, sources = defaultdict(list), dict[str, str | None]()
    for judgement in judgements:
        for text, rating in judgement.comments:
            ratings[text].append(rating)
            sources.setdefault(text, judgement.post["source"])
    return [
        (judgements[0].post | {"text": text, "source": sources[text]}, fmean(given)) for text, given in ratings.items()
    ]


def _of_ratings(rated: Sequence[tuple[Row, float]]) -> Comparison:
    ratings = [round(rating, 9) for _, rating in rated]  # two means of equal ratings may differ in their last bit
    pairs = [(one, other) for one, other in permutations(range(len(rated)), 2) if ratings[one] > ratings[other]]
    return Comparison([row for row, _ in rated], pairs)


def _of_pairs(judgements: Sequence[Judgement]) -> Comparison:
    texts = list(dict.fromkeys(text for one in judgements for text, _ in one.comments))
    pairs = [(texts.index(one.comments[0][0]), texts.index(one.comments[1][0])) for one in judgements]
    rows = [judgements[0].post | {"text": text} for text in texts]
    return Comparison(rows, [(better, worse) for better, worse in pairs if better != worse])


def _parts(items: list[Item], most: int, chance: random.Random) -> Iterator[list[Item]]:
    count = math.ceil(len(items) / most)
    mixed = chance.sample(items, len(items)) if count > 1 else items
    return (mixed[start::count] for start in range(count))


def rows_of(comparisons: Sequence[Comparison]) -> list[Row]:
    """The rows of all the comparisons, in order."""
    return [row for comparison in comparisons for row in comparison.rows]


def fingerprint_comparisons(comparisons: Sequence[Comparison], extractors: Mapping[str, str]) -> str:
    """A hash of what a job learns from, by which it knows its data again."""
    pairs = [comparison.pairs for comparison in comparisons]
    return digest(with_image_hashes(rows_of(comparisons)), pairs, list(extractors))
