"""Rows as a `datasets.Dataset` that gives every cell back as it was."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow
from datasets import Dataset, DatasetInfo, Features, Json

from visp_trl.settings.nesting import is_too_deep

_MAX_ARROW_DEPTH = 10  # the library hashes a column's type by recursion


class ExactJson(Json):
    """A JSON column that Python parses: the library's parser alters 0.3, and fails on a long integer."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def exact_dataset(columns: Mapping[str, Sequence[Any]]) -> Dataset:
    """A `Dataset` of these columns. One that Arrow would alter is stored as JSON."""
    table = pyarrow.table({name: _array(cells) for name, cells in columns.items()})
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
