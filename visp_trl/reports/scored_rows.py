"""Choose the rows on which a model, or files of predictions, are scored."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from visp_trl.context.extraction import fill_context
from visp_trl.data.leaks.left_out import NOTHING_LEFT_OUT, LeftOut, drawn, undrawn_ids, without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.splits import split_rows, why_empty
from visp_trl.data.tables.cells import fold
from visp_trl.data.task import Task
from visp_trl.errors import UserError, did_you_mean
from visp_trl.migrations.splits import split_as_trained

PREDICTIONS = "predictions.jsonl"
LEFT_OUT = "left_out.json"
"""Beside a model's predictions, if it has none for some rows, since it was trained on them or they were `NOT_DRAWN`."""
NOT_DRAWN = "not_drawn"


def report_columns(names: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """The columns that `--report_by` names, as the rows spell them."""
    columns = {fold(name): name for row in rows for name in row} if names else {}
    for name in names:
        if fold(name) not in columns:
            raise UserError(
                f"--report_by {name}: the examples to score have no such column.{did_you_mean(name, columns.values())} "
                f"They have {', '.join(columns.values())}."
            )
    return [columns[fold(name)] for name in names]


@dataclass(frozen=True)
class ScoredRows:
    """The `rows` of one `split` that a report scores, and what was taken out of it."""

    rows: list[Row]
    split: str
    training: Sequence[Row] = ()
    """The rows that baselines draw on, and that completions may have copied."""
    table_training: ExampleHashes = field(default_factory=ExampleHashes)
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
            return cls(fill_context(rows, {}, task=task), split)
        if trained is not None and "split" not in rows[0]:
            rows = split_as_trained(rows, seed, trained)
        # Predictions for the training split are for all of its rows.
        kept = rows if split == "train" and "split" in rows[0] else split_rows(rows, seed, may_lose_most=True)
        kept = fill_context(kept, {}, task=task)
        if not (scored := [row for row in kept if row["split"] == split]):
            raise UserError(f"{source} has no {split} example. {why_empty(rows, split)} Or choose another --split.")
        if split == "train":
            return cls(scored, split)
        training = [row for row in kept if row["split"] == "train"]
        return cls(scored, split, training, ExampleHashes.of(row for row in rows if row.get("split") == "train"))

    def without(self, provenance: Provenance) -> Self:
        """Leave out the rows that a model or its rewards have seen, which may be all."""
        kept, left_out = without_learnt(self.rows, provenance, self.split)
        if earlier := self.left_out.ids:
            ids = [*earlier, *left_out.ids]
            counts = {"posts": len(ids), "ids": ids, "learnt_by_a_system": self.left_out.learnt_by_a_system}
            left_out = left_out.model_copy(update=counts)
        return replace(self, rows=kept, left_out=left_out)

    def drawn(self, count: int | None, seed: int) -> Self:
        """Keep a random `count` of the rows, or all."""
        kept = drawn(self.rows, count, seed)
        return replace(self, rows=kept, undrawn=self.undrawn + undrawn_ids(self.rows, kept))
