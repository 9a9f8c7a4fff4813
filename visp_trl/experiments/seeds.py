"""Means and differences over training seeds, with intervals that hold both the seeds' variation and the examples'.

The runs of a case by the examples form a two-way table in which both are random. The jackknife gives each example's
influence on any metric, so a corpus metric such as BLEU is analysed as a mean is. docs/comparing.md has the formula.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel
from scipy.stats import chi2, t

from visp_trl.evaluation.statistics import Interval, MetricStats, direction

BySeed = Mapping[int, MetricStats]
"""One metric of a case's runs. All have the same examples, of which each may cover its own."""

_UPPER_QUANTILE = 0.975
# Without it, two seeds that vary little would be called different in 1% of studies. It was set by simulation.
_SHARED_ALLOWANCE = 0.1


class SeedDifference(BaseModel):
    """One case's metric minus another's."""

    difference: float
    interval: Interval
    real: bool
    """Whether the interval excludes 0, and both cases have at least two seeds."""
    paired_seeds: list[int]
    """The seeds that it is taken on, where the cases share at least two. Otherwise it is on all, unpaired."""


class _Runs(NamedTuple):
    values: np.ndarray
    """(seeds,)"""
    influences: np.ndarray
    """(seeds, examples). The squares of a run's add up to its variance between sets of examples."""

    @classmethod
    def of(cls, runs: Sequence[MetricStats]) -> Self:
        values = np.array([run.value() for run in runs])
        left_out = np.array([run.combine(run.statistics.sum(0) - run.statistics) for run in runs])
        left_out = np.where(np.isnan(left_out), values[:, None], left_out)
        examples = left_out.shape[1]
        return cls(values, (left_out.mean(1, keepdims=True) - left_out) * np.sqrt((examples - 1) / examples))


def mean_over_seeds(by_seed: BySeed) -> tuple[float, Interval]:
    """A metric's mean over the seeds, and its 95% interval. That of one seed holds the examples' variation alone."""
    (by_seed,) = _on_covered(by_seed)
    return _estimate(_Runs.of(list(by_seed.values())))


def difference_over_seeds(ours: BySeed, theirs: BySeed) -> SeedDifference:
    """`ours` minus `theirs`. The examples are paired, and so are the seeds if the two share at least two."""
    ours, theirs = _on_covered(ours, theirs)
    shared = [seed for seed in ours if seed in theirs]
    paired = shared if len(shared) > 1 else []
    added, taken = (_Runs.of([side[seed] for seed in paired or side]) for side in (ours, theirs))
    if paired:
        difference, bounds = _estimate(_Runs(added.values - taken.values, added.influences - taken.influences))
    else:
        difference, bounds = _estimate(added, _Runs(-taken.values, -taken.influences))
    can_vary = min(len(ours), len(theirs), *(run.covered.sum() for run in (*ours.values(), *theirs.values()))) > 1
    real = bool(can_vary and direction(bounds))
    return SeedDifference(difference=difference, interval=bounds, real=real, paired_seeds=paired)


def _on_covered(*cases: BySeed) -> list[BySeed]:
    """Drop the examples that no run covers, which would otherwise count as evidence."""
    covered = np.any([run.covered for by_seed in cases for run in by_seed.values()], axis=0)
    return [{seed: run.among(covered) for seed, run in by_seed.items()} for by_seed in cases]


def _estimate(*groups: _Runs) -> tuple[float, Interval]:
    """The sum of the means of independent groups of runs, and its interval."""
    value = float(sum(group.values.mean() for group in groups))
    influences = np.sum([group.influences.mean(0) for group in groups], axis=0)
    between_examples = (influences**2).sum()
    squared = t.ppf(_UPPER_QUANTILE, max(len(influences) - 1, 1)) ** 2 * between_examples
    if repeated := [group for group in groups if len(group.values) > 1]:
        between_seeds = sum(group.values.var(ddof=1) / len(group.values) for group in repeated)
        # What differs with seed and example at once, such as the luck of sampling, is in both variances.
        in_both = sum(group.influences.var(0, ddof=1).sum() / len(group.values) for group in repeated)
        freedom = sum(len(group.values) - 1 for group in repeated)
        # A variance from few seeds mostly falls short of its mean, so its median is what chance alone would give.
        expected = (chi2.median(freedom) * in_both + _SHARED_ALLOWANCE * max(between_examples - in_both, 0)) / freedom
        squared += t.ppf(_UPPER_QUANTILE, freedom) ** 2 * max(between_seeds - expected, 0)
    margin = float(np.sqrt(squared))
    return value, [value - margin, value + margin]
