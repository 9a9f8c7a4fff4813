"""Load a table for the trainers, as `datasets` splits that give every cell back as it was."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow
from datasets import Dataset, DatasetDict, DatasetInfo, Features, Json

from visp_trl.context.extraction import fill_context
from visp_trl.data.examples import read_examples
from visp_trl.data.messages import has_prompts
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits, split_rows
from visp_trl.data.task import choose_task
from visp_trl.settings.from_python import as_source
from visp_trl.settings.nesting import is_too_deep

_MAX_ARROW_DEPTH = 10  # the library hashes a column's type by recursion


def load_posts(
    source: str | Path | Dataset | DatasetDict,
    *,
    seed: int = 42,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    optional_target: bool = False,
    prompt_template: str | None = None,
    fetch_images: bool = False,
) -> DatasetDict:
    """Load examples for the trainers, split with no leak from a held-out row into training.

    Args:
        source: A table, a folder of tables or of photos, a Hub data set, or a data set that is loaded already.
        seed: Seeds the 8:1:1 split of data that has none.
        columns: The table's name for each of our columns, where it differs.
        skip_bad_rows: Whether to leave out the rows that cannot be used, in place of refusing the table.
        optional_target: Whether some rows may lack a target.
        prompt_template: The prompt, which decides the task. Without one, rows with targets are the default task's.
        fetch_images: Whether an image may be fetched from its URL.

    Returns:
        A `DatasetDict` of `train`, `validation` and `test`.
    """
    rows = read_examples(
        as_source(source),
        columns=columns,
        skip_bad_rows=skip_bad_rows,
        optional_target=optional_target,
        fetch_images=fetch_images,
    )
    has_task = prompt_template is not None or (any(row.get("target") for row in rows) and not has_prompts(rows))
    task = choose_task(None, prompt_template) if has_task else None
    splits = Splits.of(fill_context(split_rows(rows, seed), {}, task=task))
    return DatasetDict({name: to_dataset(split, list(splits.rows[0])) for name, split in splits.items()})


class ExactJson(Json):
    """A JSON column that Python parses: the library's parser alters 0.3, and fails on a long integer."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def to_dataset(rows: Sequence[Row], columns: Sequence[str]) -> Dataset:
    """A `Dataset` of these columns of the rows. One that Arrow would alter is stored as JSON."""
    table = pyarrow.table({name: _array([row.get(name) for row in rows]) for name in columns})
    features = Features.from_arrow_schema(table.schema)
    features.update({name: ExactJson() for name, feature in features.items() if isinstance(feature, Json)})
    return Dataset(table, DatasetInfo(features=Features(features)))


def _array(cells: Sequence[Any]) -> Any:
    """Arrow gives a column one type, so it pads objects with each other's keys and makes 1.0 of a 1 beside 2.5."""
    try:
        array = pyarrow.array(cells)
        if _encoded(array.to_pylist()) == _encoded(cells) and not is_too_deep(cells, _MAX_ARROW_DEPTH):
            return array
    except (pyarrow.ArrowException, OverflowError, TypeError):
        pass
    return pyarrow.array([None if cell is None else _encoded(cell) for cell in cells], pyarrow.json_())


def _encoded(value: Any) -> str:
    return json.dumps(value, default=str)
