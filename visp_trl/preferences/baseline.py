"""What can be told from a comment's length, case and punctuation alone."""

import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from visp_trl.data.rows import Row
from visp_trl.preferences.comparisons import Comparison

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
