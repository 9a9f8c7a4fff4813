"""Leave out of a score the posts that were learnt, or that were not drawn, and count them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.splits import BY_NOTHING, BY_TEXT, LINKED_BY


def without_learnt(rows: Sequence[Row], learnt: Provenance, split: str) -> tuple[list[Row], dict[str, Any]]:
    """The rows to score, and a report's `left_out`. Whoever asks for the training split or the paper's gets it all."""
    if split == "train" or (rows and rows[0].get(LINKED_BY) == BY_NOTHING):
        learnt = Provenance()
    found = {
        "trained_on": known(rows, learnt.trained),
        "learnt_by_a_reward": known(rows, learnt.through_rewards),
        # Tuning is what a validation split is for.
        "tuned_on": known(rows, ExampleHashes() if split == "validation" else learnt.tuned),
    }
    is_out = [any(flags) for flags in zip(*found.values(), strict=True)]
    ids = [row["id"] for row, out in zip(rows, is_out, strict=True) if out]
    counts = {"posts": len(ids), **{reason: sum(flags) for reason, flags in found.items()}, "ids": ids}
    return [row for row, out in zip(rows, is_out, strict=True) if not out], counts


def drawn(rows: Sequence[Row], count: int | None, seed: int) -> list[Row]:
    """`count` of the rows, or all, in their order. A larger count draws the same rows and more."""
    return [rows[index] for index in sorted(np.random.default_rng(seed).permutation(len(rows))[:count])]


def undrawn_ids(rows: Sequence[Row], kept: Sequence[Row]) -> list[str]:
    ids = {row["id"] for row in kept}
    return [row["id"] for row in rows if row["id"] not in ids]


def known(rows: Sequence[Row], marks: ExampleHashes) -> list[bool]:
    return marks.match(rows, by_text_alone=bool(rows) and rows[0].get(LINKED_BY) == BY_TEXT)


def describe(left_out: dict[str, Any]) -> str:
    """Such as `3 trained on, 2 learnt by a reward`. A post may count under several."""
    reasons = {name: count for name, count in left_out.items() if name not in ("posts", "ids") and count}
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in reasons.items())
