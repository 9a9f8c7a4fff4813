"""A metric as statistics that add up over posts, so that it can be bootstrapped and taken on any subset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, Field

RESAMPLES = 1000
# BLEU is smoothed, so two systems that both match nothing differ by a speck. This much is shown as 0.000.
_NEGLIGIBLE = 5e-4

Values = dict[str, float]
"""The value of each metric, by its key."""
Interval = list[float]
"""The low and the high end of a 95% interval."""


class Difference(BaseModel):
    """One system's metric minus another's, on the `posts` examples that both cover."""

    difference: float
    interval: Interval
    posts: int


class RewardLead(Difference, populate_by_name=True):
    """A difference in mean reward, with the two means."""

    theirs: float = Field(validation_alias="from", serialization_alias="from")
    ours: float = Field(validation_alias="to", serialization_alias="to")


@dataclass(frozen=True)
class Measure:
    statistics: np.ndarray
    """(posts, n)"""
    combine: Callable[[np.ndarray], np.ndarray]
    """From sums of statistics, (..., n), to the metric. It is NaN where the metric is undefined."""
    posts: np.ndarray | None = None
    """Marks the posts that it was taken on, if not all. The others' statistics are 0."""

    @property
    def covered(self) -> np.ndarray:
        return np.ones(len(self.statistics), bool) if self.posts is None else self.posts

    def only(self, posts: np.ndarray) -> "Measure":
        return Measure(self.statistics * posts[:, None], self.combine, self.covered & posts)

    def spread(self, posts: np.ndarray) -> "Measure":
        """This measure of the marked posts, as one of all."""
        statistics = np.zeros((len(posts), self.statistics.shape[1]))
        statistics[posts] = self.statistics
        return Measure(statistics, self.combine, posts)

    def value(self, posts: np.ndarray | slice = slice(None)) -> float:
        return float(self.combine(self.statistics[posts].sum(0)))

    def resampled(self, counts: np.ndarray) -> np.ndarray:
        return self.combine(counts @ self.statistics)


def ratio(numerators: Sequence[float] | np.ndarray, denominators: Sequence[float] | np.ndarray) -> Measure:
    statistics = np.column_stack([numerators, denominators]).astype(float)
    return Measure(statistics, lambda sums: sums[..., 0] / np.where(sums[..., 1] > 0, sums[..., 1], np.nan))


def mean(values: Sequence[float] | np.ndarray, scale: float = 1) -> Measure:
    return ratio(np.asarray(values, float) * scale, np.ones(len(values)))


def mean_of_known(values: Sequence[float | None]) -> Measure:
    """Posts with None or NaN are left out."""
    scores = np.array(values, float)
    return mean(np.nan_to_num(scores)).only(~np.isnan(scores))


def needing(measure: Measure, usable: Sequence[bool] | np.ndarray) -> Measure:
    """`measure`, but undefined on posts of which none is `usable`."""
    statistics = np.column_stack([measure.statistics, usable])
    return Measure(statistics, lambda sums: np.where(sums[..., -1] > 0, measure.combine(sums[..., :-1]), np.nan))


def defined(values: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in values.items() if not np.isnan(value)}


def resample_counts(posts: int, seed: int) -> np.ndarray:
    """(resamples, posts): how often each post is drawn. Sharing it between systems makes their differences paired."""
    return np.random.default_rng(seed).multinomial(posts, np.full(posts, 1 / posts), RESAMPLES).astype(float)


def interval(draws: np.ndarray) -> list[float]:
    """The central 95% of the draws on which the metric is defined."""
    return np.nanpercentile(draws, [2.5, 97.5]).tolist()


def paired(ours: Measure, theirs: Measure, counts: np.ndarray) -> Difference | None:
    """`ours` minus `theirs` on the examples that both cover, or None if that is undefined."""
    both = ours.covered & theirs.covered
    ours, theirs = ours.only(both), theirs.only(both)
    if np.isnan(difference := ours.value() - theirs.value()):
        return None
    draws = ours.resampled(counts) - theirs.resampled(counts)
    return Difference(difference=difference, interval=interval(draws), posts=int(both.sum()))


def reward_lead(rewards: Sequence[float | None], others: Sequence[float | None], seed: int) -> RewardLead | None:
    """The mean of `rewards` against that of `others`, on the examples where both have one."""
    ours, theirs = mean_of_known(rewards), mean_of_known(others)
    if not (lead := paired(ours, theirs, resample_counts(len(rewards), seed))):
        return None
    both = ours.covered & theirs.covered
    return RewardLead(ours=ours.value(both), theirs=theirs.value(both), **lead.model_dump())


def direction(bounds: Sequence[float]) -> int:
    """1 for an interval above 0, -1 for one below, and 0 for one that holds it."""
    return int(bounds[0] > _NEGLIGIBLE) - int(bounds[1] < -_NEGLIGIBLE)


def wilson_interval(share: float, count: float) -> list[float]:
    """95%, for a share of `count` independent cases. Unlike a bootstrap's, it is not empty at 0 and at 1."""
    z = 1.959964
    centre, half = share + z**2 / (2 * count), z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return np.clip(np.array([centre - half, centre + half]) / (1 + z**2 / count), 0, 1).tolist()
