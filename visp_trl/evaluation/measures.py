"""A metric as statistics that add up over posts, so that it can be bootstrapped and taken on any subset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

RESAMPLES = 1000


@dataclass(frozen=True)
class Measure:
    statistics: np.ndarray
    """(posts, n)"""
    combine: Callable[[np.ndarray], np.ndarray]
    """From sums of statistics, (..., n), to the metric."""

    def value(self, posts: Any = slice(None)) -> float:
        return float(self.combine(self.statistics[posts].sum(0)))

    def resampled(self, counts: np.ndarray) -> np.ndarray:
        return self.combine(counts @ self.statistics)


def ratio(numerators: Sequence[float] | np.ndarray, denominators: Sequence[float] | np.ndarray) -> Measure:
    statistics = np.column_stack([numerators, denominators]).astype(float)
    return Measure(statistics, lambda sums: sums[..., 0] / np.maximum(sums[..., 1], 1e-12))


def mean(values: Sequence[float] | np.ndarray, scale: float = 1) -> Measure:
    return ratio(np.asarray(values, float) * scale, np.ones(len(values)))


def resample_counts(posts: int, seed: int) -> np.ndarray:
    """(resamples, posts): how often each post is drawn. Sharing it between systems makes their differences paired."""
    return np.random.default_rng(seed).multinomial(posts, np.full(posts, 1 / posts), RESAMPLES).astype(float)


def interval(draws: np.ndarray) -> list[float]:
    """The central 95%."""
    return np.percentile(draws, [2.5, 97.5]).tolist()
