"""Load a table for the trainers, as `datasets` splits."""

from collections.abc import Mapping
from pathlib import Path

from datasets import DatasetDict

from visp_trl.context.extraction import fill_context
from visp_trl.data.examples import read_examples
from visp_trl.data.rows import to_dataset
from visp_trl.data.splits import Splits, split_rows
from visp_trl.data.task import choose_task


def load_posts(
    source: str | Path,
    *,
    seed: int = 42,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    optional_target: bool = False,
    prompt_template: str | None = None,
) -> DatasetDict:
    """Load examples for the trainers, split with no leak from a held-out row into training.

    Args:
        source: A table, a folder of tables or of photos, or a Hub data set.
        seed: Seeds the 8:1:1 split of data that has none.
        columns: The table's name for each of our columns, where it differs.
        skip_bad_rows: Whether to leave out the rows that cannot be used, in place of refusing the table.
        optional_target: Whether some rows may lack a target.
        prompt_template: The prompt, which decides the task. Without one, rows with targets are the default task's.

    Returns:
        A `DatasetDict` of `train`, `validation` and `test`.
    """
    rows = read_examples(source, columns=columns, skip_bad_rows=skip_bad_rows, optional_target=optional_target)
    has_task = prompt_template is not None or any(row.get("target") for row in rows)
    task = choose_task(None, prompt_template) if has_task else None
    splits = Splits.of(fill_context(split_rows(rows, seed), {}, task=task))
    return DatasetDict({name: to_dataset(split, list(splits.rows[0])) for name, split in splits.items()})
