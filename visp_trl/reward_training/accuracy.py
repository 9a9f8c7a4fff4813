"""How often a reward prefers the better comment of a held-out pair."""

import unicodedata
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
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
    """By split, and within it by source. `scores` has those of the `reward` and the `baseline` for every row."""
    ends = list(accumulate(len(one.rows) for one in held_out))
    wins = {
        name: np.array([_wins(one, own[end - len(one.rows) : end]) for one, end in zip(held_out, ends, strict=True)])
        for name, own in scores.items()
    }

    def figures(places: list[int]) -> dict[str, Any]:
        return _figures([held_out[at] for at in places], {name: own[places] for name, own in wins.items()})

    report = {}
    for split in sorted({one.split for one in held_out}, reverse=True):
        places = [at for at, one in enumerate(held_out) if one.split == split]
        sources = sorted({source for at in places if (source := held_out[at].source)})
        by_source = {name: figures([at for at in places if held_out[at].source == name]) for name in sources}
        report[split] = figures(places) | {"sources": by_source}
    return report


def accuracy_summary(report: Mapping[str, Any], by_source: bool = True) -> str:
    """The names of sources are cells of the user's table, so a text that may be shared goes without them."""

    def shown(one: Mapping[str, Any]) -> str:
        return f"{one['accuracy']:.1%} ({one['interval'][0]:.1%} to {one['interval'][1]:.1%})"

    lines = ["Accuracy on held-out pairs, with 95% intervals. The baseline knows only length, case and punctuation."]
    for split, whole in report.items():
        for name, own in [(split, whole), *((f"  {name}", own) for name, own in whole["sources"].items() if by_source)]:
            lines.append(
                f"{name}, {own['pairs']} pairs: reward {shown(own['reward'])}, baseline {shown(own['baseline'])}"
            )
        if not (whole["gain"]["interval"] and whole["gain"]["interval"][0] > 0):
            lines.append(f"The {split} pairs do not show that the reward beats the baseline.")
    return "\n".join(lines)


def _wins(comparison: Comparison, scores: Sequence[float]) -> float:
    """A tie is half a win."""
    return sum((1 + np.sign(scores[better] - scores[worse])) / 2 for better, worse in comparison.pairs)


def _figures(comparisons: Sequence[Comparison], wins: Mapping[str, np.ndarray]) -> dict[str, Any]:
    groups = _independent_groups(comparisons)
    pairs = np.bincount(groups, [len(one.pairs) for one in comparisons])
    totals = {name: np.bincount(groups, own) for name, own in wins.items()}
    gain = ratio(totals["reward"] - totals["baseline"], pairs)
    spread = (
        interval(gain.resampled(resample_counts(len(pairs), seed=0))) if len(pairs) >= _FEWEST_TO_RESAMPLE else None
    )
    return {
        "pairs": int(pairs.sum()),
        "independent_groups": len(pairs),
        **{name: _accuracy(own, pairs) for name, own in totals.items()},
        "gain": {"accuracy": gain.value(), "interval": spread},
    }


def _independent_groups(comparisons: Sequence[Comparison]) -> np.ndarray:
    groups = DisjointSet(row["linked_group"] for one in comparisons for row in one.rows)
    for one in comparisons:
        for row in one.rows:
            groups.merge(one.rows[0]["linked_group"], row["linked_group"])
    return np.unique([groups[one.rows[0]["linked_group"]] for one in comparisons], return_inverse=True)[1]


def _accuracy(wins: np.ndarray, pairs: np.ndarray) -> dict[str, Any]:
    """Wilson's interval, for the number of independent pairs that would vary as much as these groups do."""
    groups, total = len(pairs), pairs.sum()
    share = float(wins.sum() / total)
    variance = np.square(wins - share * pairs).sum() / total**2 * groups / max(groups - 1, 1)
    n = float(np.clip(share * (1 - share) / variance, groups, total)) if variance > 1e-12 else groups
    return {"accuracy": share, "interval": wilson_interval(share, n)}


_MARKS = ("!", "?", ".", ",", "#", "@", "'\u2019", '"\u201c\u201d', ":;", "()", "-\u2013\u2014", "*", "\u2026")


def surface_features(text: str) -> list[float]:
    capitals = sum(letter.isupper() for letter in text)
    counts = [
        len(text),
        len(text.split()),
        capitals,
        sum(word.isupper() and len(word) > 1 for word in text.split()),
        sum(unicodedata.category(letter).startswith("P") for letter in text),
        text.count("..."),
        *(sum(map(text.count, marks)) for marks in _MARKS),
    ]
    ends = [text[:1].isupper(), *(text.endswith(mark) for mark in ".!?")]
    return [*np.log1p(counts), capitals / max(len(text), 1), *map(float, ends)]


def fit_baseline(training: Sequence[Comparison]) -> Callable[[Sequence[Row]], list[float]]:
    """Logistic regression on the differences within pairs, of the texts as they were typed."""
    differences = []
    for one in training:
        features = np.array([surface_features(row["text"]) for row in one.rows])
        differences += [features[better] - features[worse] for better, worse in one.pairs]
    scale = np.sqrt(np.mean(np.square(differences), axis=0)).clip(min=1e-6)
    inputs = np.array(differences) / scale

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = inputs @ weights
        return np.logaddexp(0, -margins).sum() + weights @ weights / 2, weights - expit(-margins) @ inputs

    weights = minimize(loss, np.zeros(len(scale)), jac=True, method="L-BFGS-B").x / scale
    return lambda rows: [float(weights @ surface_features(row["text"])) for row in rows]
