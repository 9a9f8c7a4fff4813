"""Leave out of a score the rows that were learnt, or that were not drawn, and count them."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import BY_NOTHING, BY_TEXT, LINKED_BY, Row


class LeftOut(BaseModel, frozen=True):
    """The examples that a score leaves out because a model has seen them. One may count under several reasons."""

    posts: int
    """How many there are."""
    trained_on: int = 0
    learnt_by_a_reward: int = 0
    tuned_on: int = 0
    learnt_by_a_system: int = 0
    """By a model behind one of the prediction files."""
    ids: list[str]

    @property
    def reasons(self) -> str:
        """The counts in words, such as `3 trained on, 2 learnt by a reward`."""
        counts = self.model_dump(exclude={"posts", "ids"})
        return ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in counts.items() if count)


NOTHING_LEFT_OUT = LeftOut(posts=0, trained_on=0, learnt_by_a_reward=0, tuned_on=0, ids=[])


def without_learnt(rows: Sequence[Row], provenance: Provenance, split: str) -> tuple[list[Row], LeftOut]:
    """Drop the rows that a model or its rewards have learnt from.

    Args:
        rows: The rows of the split that is scored.
        provenance: What the model and its rewards have learnt from.
        split: Its name. Nothing is dropped from `train`, nor from a table that turns the leak checks off.

    Returns:
        The rows to score, and a report's `left_out`: the counts by reason and the ids.
    """
    if split == "train" or (rows and rows[0].get(LINKED_BY) == BY_NOTHING):
        provenance = Provenance()
    found = {
        "trained_on": known(rows, provenance.trained),
        "learnt_by_a_reward": known(rows, provenance.through_rewards),
        # Tuning is what a validation split is for.
        "tuned_on": known(rows, ExampleHashes() if split == "validation" else provenance.tuned),
    }
    is_out = [any(flags) for flags in zip(*found.values(), strict=True)]
    ids = [row["id"] for row, out in zip(rows, is_out, strict=True) if out]
    counts = LeftOut(posts=len(ids), ids=ids, **{reason: sum(flags) for reason, flags in found.items()})
    return [row for row, out in zip(rows, is_out, strict=True) if not out], counts


def drawn(rows: Sequence[Row], count: int | None, seed: int) -> list[Row]:
    """Draw `count` of the rows, or all, in their order. A larger count draws the same rows and more."""
    return [rows[index] for index in sorted(np.random.default_rng(seed).permutation(len(rows))[:count])]


def undrawn_ids(rows: Sequence[Row], kept: Sequence[Row]) -> list[str]:
    ids = {row["id"] for row in kept}
    return [row["id"] for row in rows if row["id"] not in ids]


def known(rows: Sequence[Row], hashes: ExampleHashes) -> list[bool]:
    """Whether each row is among the hashed ones, compared as strictly as its table asks."""
    return hashes.match(rows, by_text_alone=bool(rows) and rows[0].get(LINKED_BY) == BY_TEXT)
