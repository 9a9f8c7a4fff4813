"""Choose the rows on which a saved model, or files of predictions, are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.left_out import NOTHING_LEFT_OUT, LeftOut, drawn, undrawn_ids, without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.splits import split_rows, why_empty
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.task import Task
from visp_trl.errors import UserError
from visp_trl.migrations.splits import split_as_trained
from visp_trl.reports.prediction_files import read_systems
from visp_trl.storage import read_json

PREDICTIONS = "predictions.jsonl"
LEFT_OUT = "left_out.json"
"""Beside a model's predictions, if it has none for some rows, since it was trained on them or they were `NOT_DRAWN`."""
NOT_DRAWN = "not_drawn"


@dataclass(frozen=True)
class ScoredRows:
    """A table's rows by split, which `split` is scored, and what was taken out of that one."""

    splits: dict[str, list[Row]]
    split: str
    table_training: ExampleHashes
    """The table's training rows as it has them, on which a system from elsewhere may have been trained."""
    left_out: LeftOut = NOTHING_LEFT_OUT
    undrawn: list[str] = field(default_factory=list)
    """The ids of the rows that `report_posts` passed over."""

    @classmethod
    def of(
        cls,
        source: str,
        rows: Sequence[Row],
        split: str,
        seed: int,
        task: Task,
        trained: ExampleHashes | None = None,
    ) -> Self:
        """Split a table as training does.

        Args:
            source: Its name, for messages.
            rows: Its rows.
            split: The one to score, or "all".
            seed: Of the split, where the table has none.
            task: Says whether text that leaks the answer is hidden.
            trained: A model's training examples. A table with no split gets the one that the model was trained with.
        """
        if split == "all":
            return cls({"all": fill_context(rows, {}, task=task)}, split, ExampleHashes())
        if trained is not None and "split" not in rows[0]:
            rows = split_as_trained(rows, seed, trained)
        # Predictions for the training split are for all of its rows.
        kept = rows if split == "train" and "split" in rows[0] else split_rows(rows, seed, may_lose_most=True)
        kept = fill_context(kept, {}, task=task)
        splits = {name: [row for row in kept if row["split"] == name] for name in SPLITS}
        if not splits[split]:
            raise UserError(f"{source} has no {split} post. {why_empty(rows, split)} Or choose another --split.")
        return cls(splits, split, ExampleHashes.of(row for row in rows if row.get("split") == "train" != split))

    @property
    def rows(self) -> list[Row]:
        """The rows to score."""
        return self.splits[self.split]

    def without(self, provenance: Provenance) -> Self:
        """Leave out the rows that a model or its rewards have seen."""
        kept, left_out = without_learnt(self.rows, provenance, self.split)
        if not kept:
            raise UserError(
                f"The model or its reward has learnt all {len(self.rows)} of these posts ({left_out.reasons}), by "
                "their text or their picture. Give --data with other posts, or pass --score_learnt for inflated scores."
            )
        return replace(self, splits=self.splits | {self.split: kept}, left_out=left_out)

    def drawn(self, count: int | None, seed: int) -> Self:
        """Keep a random `count` of the rows, or all."""
        kept = drawn(self.rows, count, seed)
        return replace(self, splits=self.splits | {self.split: kept}, undrawn=undrawn_ids(self.rows, kept))

    def with_predictions(self, paths: Sequence[Path]) -> tuple[Self, dict[str, list[str]]]:
        """Keep the rows that none of the files' models has seen, and read each file's completions for them."""
        beside = [path.with_name(LEFT_OUT) for path in paths if path.name == PREDICTIONS]
        notes = [read_json(note) for note in beside if note.exists()]
        learnt = {name for note in notes for name in note["ids"]}
        passed_over = {name for note in notes for name in note.get(NOT_DRAWN, ())} - learnt
        ids, undrawn = ([row["id"] for row in self.rows if row["id"] in names] for names in (learnt, passed_over))
        if not (kept := [row for row in self.rows if row["id"] not in learnt and row["id"] not in passed_over]):
            raise UserError(
                "Each of these posts was learnt by one of the models, or passed over by its --report_posts, so none "
                "is left to compare them on."
            )
        left_out = LeftOut(posts=len(ids), learnt_by_a_system=len(ids), ids=ids)
        scored = replace(self, splits=self.splits | {self.split: kept}, left_out=left_out, undrawn=undrawn)
        return scored, read_systems(paths, kept, ids + undrawn)
