"""Label training rows by length and strength, so that a prompt can ask for either."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.data.text import words

# Saved control vectors are in this order.
CONTROL_LABELS = (
    ("length", "short"),
    ("length", "medium"),
    ("length", "long"),
    ("strength", "mild"),
    ("strength", "strong"),
)
WORD_RANGES = {"short": (0, 10), "medium": (11, 19), "long": (20, math.inf)}
# Some prompts go without a label, so that the model also learns to write when nothing is asked for.
_UNLABELLED = 0.2


def control_column(control: str) -> str:
    """The column in which a row asks for a value of that control."""
    return f"asked_{control}"


def asked_labels(row: Mapping[str, Any], controls: Collection[str]) -> list[bool]:
    """For each of `CONTROL_LABELS`, whether the row asks for it and the policy was taught that control."""
    return [control in controls and row.get(control_column(control)) == label for control, label in CONTROL_LABELS]


def with_lengths(rows: Sequence[Row], seed: int) -> list[Row]:
    """Label most rows by the length of their reference completion. The seed chooses those that go unlabelled."""
    draw = random.Random(seed).random
    return [row | {control_column("length"): "any" if draw() < _UNLABELLED else _length(row["text"])} for row in rows]


def with_strengths(rows: Sequence[Row], scores: Sequence[float]) -> list[Row]:
    """Label the rows by their scores: the lowest third is mild, and the highest third is strong."""
    low, high = np.nanquantile(scores, [1 / 3, 2 / 3])
    labels = ["mild" if score < low else "strong" if score > high else "any" for score in scores]
    return [row | {control_column("strength"): label} for row, label in zip(rows, labels, strict=True)]


def _length(text: str) -> str:
    return next(name for name, (_, most) in WORD_RANGES.items() if len(words(text)) <= most)
