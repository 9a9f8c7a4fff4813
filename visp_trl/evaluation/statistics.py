"""A metric as statistics that add up over examples, so that it can be bootstrapped and taken on any subset."""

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
    parts: dict[str, "RewardLead"] = {}
    """Of a sum of several rewards: the same for each, by its name and before its weight."""


@dataclass(frozen=True)
class MetricStats:
    """One system's statistics on each example, and the function that makes a metric of their sums."""

    statistics: np.ndarray
    """(examples, n)"""
    combine: Callable[[np.ndarray], np.ndarray]
    """From sums of statistics, (..., n), to the metric. It is NaN where the metric is undefined."""
    mask: np.ndarray | None = None
    """Marks the examples that it was taken on, if not all. The others' statistics are 0."""

    @property
    def covered(self) -> np.ndarray:
        """A mask of the examples that it was taken on."""
        return np.ones(len(self.statistics), bool) if self.mask is None else self.mask

    def only(self, mask: np.ndarray) -> "MetricStats":
        """The same metric on the examples that `mask` marks."""
        return MetricStats(self.statistics * mask[:, None], self.combine, self.covered & mask)

    def spread(self, mask: np.ndarray) -> "MetricStats":
        """The same metric within a larger set, in which `mask` marks its examples."""
        statistics = np.zeros((len(mask), self.statistics.shape[1]))
        statistics[mask] = self.statistics
        covered = mask.copy()
        covered[mask] = self.covered
        return MetricStats(statistics, self.combine, covered)

    def among(self, chosen: np.ndarray) -> "MetricStats":
        """The same metric within the smaller set that `chosen` marks."""
        return MetricStats(self.statistics[chosen], self.combine, self.covered[chosen])

    def value(self, examples: np.ndarray | slice = slice(None)) -> float:
        """The metric, on all examples or on those that are indexed."""
        return float(self.combine(self.statistics[examples].sum(0)))

    def resampled(self, counts: np.ndarray) -> np.ndarray:
        """The metric on each resample of `resample_counts`."""
        return self.combine(counts @ self.statistics)


def ratio(numerators: Sequence[float] | np.ndarray, denominators: Sequence[float] | np.ndarray) -> MetricStats:
    """The metric that divides one sum by the other."""
    statistics = np.column_stack([numerators, denominators]).astype(float)
    return MetricStats(statistics, lambda sums: sums[..., 0] / np.where(sums[..., 1] > 0, sums[..., 1], np.nan))


def mean(values: Sequence[float] | np.ndarray, scale: float = 1) -> MetricStats:
    """The metric that averages a value for each example, times `scale`."""
    return ratio(np.asarray(values, float) * scale, np.ones(len(values)))


def mean_of_known(values: Sequence[float | None]) -> MetricStats:
    """The mean over the examples whose value is neither None nor NaN."""
    scores = np.array(values, float)
    return mean(np.nan_to_num(scores)).only(~np.isnan(scores))


def needing(stats: MetricStats, usable: Sequence[bool] | np.ndarray) -> MetricStats:
    """The same metric, but undefined on a set in which no example is `usable`."""
    statistics = np.column_stack([stats.statistics, usable])
    return MetricStats(statistics, lambda sums: np.where(sums[..., -1] > 0, stats.combine(sums[..., :-1]), np.nan))


def defined(values: Mapping[str, float]) -> Values:
    """The values that are not NaN."""
    return {name: value for name, value in values.items() if not np.isnan(value)}


def resample_counts(examples: int, seed: int) -> np.ndarray:
    """How often the bootstrap draws each example, as (resamples, examples). Systems that share it are paired."""
    return np.random.default_rng(seed).multinomial(examples, np.full(examples, 1 / examples), RESAMPLES).astype(float)


def interval(draws: np.ndarray) -> Interval:
    """The central 95% of the draws on which the metric is defined."""
    return np.nanpercentile(draws, [2.5, 97.5]).tolist()


def paired(ours: MetricStats, theirs: MetricStats, counts: np.ndarray) -> Difference | None:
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
    """The side of 0 on which an interval lies: 1 above, -1 below, and 0 if it holds 0."""
    return int(bounds[0] > _NEGLIGIBLE) - int(bounds[1] < -_NEGLIGIBLE)


def wilson_interval(share: float, count: float) -> Interval:
    """The 95% interval of a share of `count` independent cases. Unlike a bootstrap's, it is not empty at 0 and at 1."""
    z = 1.959964
    centre, half = share + z**2 / (2 * count), z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    return np.clip(np.array([centre - half, centre + half]) / (1 + z**2 / count), 0, 1).tolist()
