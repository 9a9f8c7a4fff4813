"""How often a reward prefers the better completion of a held-out pair."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.optimize import minimize
from scipy.special import expit

from visp_trl.data.rows import Row
from visp_trl.evaluation.statistics import interval, ratio, resample_counts, wilson_interval
from visp_trl.reward_training.comparisons import Comparison

# A few groups may all agree by chance, and a bootstrap would then show no doubt.
_FEWEST_TO_RESAMPLE = 10


def accuracy_report(held_out: Sequence[Comparison], scores: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """The accuracies and their intervals by split, and within it by source.

    Args:
        held_out: The comparisons.
        scores: Under `reward` and `baseline`, a score for every row of those, in order.
    """
    ends = np.cumsum([len(comparison.rows) for comparison in held_out])
    by_comparison = {name: np.split(np.array(values), ends[:-1]) for name, values in scores.items()}
    wins = {name: np.array(list(map(_wins, held_out, parts))) for name, parts in by_comparison.items()}

    def figures(indices: list[int]) -> dict[str, Any]:
        return _figures([held_out[index] for index in indices], {name: won[indices] for name, won in wins.items()})

    report = {}
    for split in sorted({comparison.split for comparison in held_out}, reverse=True):
        indices = [index for index, comparison in enumerate(held_out) if comparison.split == split]
        sources = sorted({source for index in indices if (source := held_out[index].source)})
        by_source = {name: figures([index for index in indices if held_out[index].source == name]) for name in sources}
        report[split] = figures(indices) | {"sources": by_source}
    return report


def accuracy_summary(report: Mapping[str, Any], by_source: bool = True) -> str:
    """The report as text. A text that may be shared goes without `by_source`, whose names are the user's cells."""

    def shown(figure: Mapping[str, Any]) -> str:
        return f"{figure['accuracy']:.1%} ({figure['interval'][0]:.1%} to {figure['interval'][1]:.1%})"

    lines = ["Accuracy on held-out pairs, with 95% intervals. The baseline knows only length, case and punctuation."]
    for split, whole in report.items():
        sources = {f"  {name}": part for name, part in whole["sources"].items() if by_source}
        for name, part in [(split, whole), *sources.items()]:
            reward, baseline = shown(part["reward"]), shown(part["baseline"])
            lines.append(f"{name}, {part['pairs']} pairs: reward {reward}, baseline {baseline}")
        if not (whole["gain"]["interval"] and whole["gain"]["interval"][0] > 0):
            lines.append(f"The {split} pairs do not show that the reward beats the baseline.")
    return "\n".join(lines)


def _wins(comparison: Comparison, scores: np.ndarray) -> float:
    """The number of pairs that the scores put in the right order. A tie counts a half."""
    return sum((1 + np.sign(scores[better] - scores[worse])) / 2 for better, worse in comparison.pairs)


def _figures(comparisons: Sequence[Comparison], wins: Mapping[str, np.ndarray]) -> dict[str, Any]:
    groups = _independent_groups(comparisons)
    pairs = np.bincount(groups, [len(comparison.pairs) for comparison in comparisons])
    totals = {name: np.bincount(groups, won) for name, won in wins.items()}
    gain = ratio(totals["reward"] - totals["baseline"], pairs)
    is_enough = len(pairs) >= _FEWEST_TO_RESAMPLE
    spread = interval(gain.resampled(resample_counts(len(pairs), seed=0))) if is_enough else None
    return {
        "pairs": int(pairs.sum()),
        "independent_groups": len(pairs),
        **{name: _accuracy(won, pairs) for name, won in totals.items()},
        "gain": {"accuracy": gain.value(), "interval": spread},
    }


def _independent_groups(comparisons: Sequence[Comparison]) -> np.ndarray:
    groups = DisjointSet(row["linked_group"] for comparison in comparisons for row in comparison.rows)
    for comparison in comparisons:
        for row in comparison.rows:
            groups.merge(comparison.rows[0]["linked_group"], row["linked_group"])
    return np.unique([groups[comparison.rows[0]["linked_group"]] for comparison in comparisons], return_inverse=True)[1]


def _accuracy(wins: np.ndarray, pairs: np.ndarray) -> dict[str, Any]:
    """Wilson's interval, for the number of independent pairs that would vary as much as these groups do."""
    groups, total = len(pairs), pairs.sum()
    share = float(wins.sum() / total)
    variance = np.square(wins - share * pairs).sum() / total**2 * groups / max(groups - 1, 1)
    n = float(np.clip(share * (1 - share) / variance, groups, total)) if variance > 1e-12 else groups
    return {"accuracy": share, "interval": wilson_interval(share, n)}


_PUNCTUATION = ("!", "?", ".", ",", "#", "@", "'\u2019", '"\u201c\u201d', ":;", "()", "-\u2013\u2014", "*", "\u2026")


def surface_features(text: str) -> list[float]:
    """What the trivial baseline knows of a text: its length, case and punctuation."""
    capitals = sum(letter.isupper() for letter in text)
    counts = [
        len(text),
        len(text.split()),
        capitals,
        sum(word.isupper() and len(word) > 1 for word in text.split()),
        sum(unicodedata.category(letter).startswith("P") for letter in text),
        text.count("..."),
        *(sum(map(text.count, marks)) for marks in _PUNCTUATION),
    ]
    ends = [text[:1].isupper(), *(text.endswith(mark) for mark in ".!?")]
    return [*np.log1p(counts), capitals / max(len(text), 1), *map(float, ends)]


def fit_baseline(training: Sequence[Comparison]) -> Callable[[Sequence[Row]], list[float]]:
    """Fit the trivial baseline: logistic regression on the differences of `surface_features` within pairs."""
    differences = []
    for comparison in training:
        features = np.array([surface_features(row["text"]) for row in comparison.rows])
        differences += [features[better] - features[worse] for better, worse in comparison.pairs]
    scale = np.sqrt(np.mean(np.square(differences), axis=0)).clip(min=1e-6)
    inputs = np.array(differences) / scale

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = inputs @ weights
        return np.logaddexp(0, -margins).sum() + weights @ weights / 2, weights - expit(-margins) @ inputs

    weights = minimize(loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B").x / scale
    return lambda rows: [float(weights @ surface_features(row["text"])) for row in rows]
