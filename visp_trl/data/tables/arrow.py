"""Read Parquet, `save_to_disk` folders and Hub data sets. A class becomes its name, and an image a file."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from pyarrow.parquet import ParquetFile

from visp_trl.data.tables.cells import Rows
from visp_trl.data.tables.image_sources import cached_image
from visp_trl.data.tables.json_files import read_json_table
from visp_trl.errors import UserError, first_line

_BATCH_SIZE = 64
_MAX_COLUMNS = 1000


def read_parquet(path: Path) -> Rows:
    """Read the rows of a Parquet file."""
    try:
        with ParquetFile(path) as file:
            return _rows(file.iter_batches(_BATCH_SIZE), _features(file.schema_arrow))
    except Exception as error:  # damage shows as an error of Arrow, of decoding or of the features' JSON
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def read_saved_dataset(folder: Path) -> dict[str, Rows]:
    """Read the rows of each split of a `save_to_disk` folder."""
    try:
        saved = datasets.load_from_disk(str(folder))
        return _splits(saved if isinstance(saved, Mapping) else {"train": saved})
    except Exception as error:  # as for Parquet
        raise UserError(f"{folder} is a damaged `save_to_disk` folder: {first_line(error)}. Save it again.") from None


def read_hub(name: str) -> dict[str, Rows]:
    """Read the rows of each split of a Hub data set."""
    try:
        builder = datasets.load_dataset_builder(name)
        if builder.name == "json" and builder.info.features is None and getattr(builder.config, "field", None) is None:
            return _json_splits(builder.config.data_files or {})
        # Left to guess a CSV's types, the library makes 7 of 007, nothing of NA, and a float of a long id.
        guesses = builder.name == "csv" and builder.info.features is None
        options: dict[str, Any] = {"converters": dict.fromkeys(range(_MAX_COLUMNS), str), "na_filter": False}
        splits = datasets.load_dataset(name, **(options if guesses else {}))
    except UserError:
        raise
    except Exception as error:  # the client raises many types for a missing or refused data set
        raise UserError(f"{name} is not a local path, and the Hub did not give it: {first_line(error)}") from None
    return _splits(splits)


def _json_splits(files: Mapping[str, Iterable[str]]) -> dict[str, Rows]:
    """Read JSON files with our own reader: `datasets` makes a time of "2024-01-02", and 1.0 of a 1 above 2.5."""
    downloads, splits = datasets.DownloadManager(), {}
    for name, urls in files.items():
        paths = map(Path, downloads.iter_files(downloads.download_and_extract(list(urls))))
        rows = (row for path in paths for _, row in read_json_table(path, path.read_text(encoding="utf-8-sig")))
        splits[str(name)] = [(f"row {number}", row) for number, row in enumerate(rows, 1)]
    return splits


def _features(schema: pyarrow.Schema) -> dict[str, Any]:
    """The feature of each column that has one. `datasets` has none for some of Arrow's types, such as a map."""
    features: dict[str, Any] = {}
    for field in schema:
        with suppress(ValueError):
            features |= datasets.Features.from_arrow_schema(pyarrow.schema([field], schema.metadata))
    return features


def _splits(splits: Mapping[str, datasets.Dataset]) -> dict[str, Rows]:
    return {
        str(name): _rows(dataset.with_format("arrow").iter(_BATCH_SIZE), dataset.features)
        for name, dataset in splits.items()
    }


def _rows(batches: Iterable[pyarrow.RecordBatch | pyarrow.Table], features: Mapping[str, Any]) -> Rows:
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
    return [
        (f"row {number}", {name: _plain(cell, features.get(name)) for name, cell in row.items()})
        for number, row in enumerate(rows, 1)
    ]


def _plain(cell: Any, feature: Any) -> Any:
    """The cell as a JSON value: a class becomes its name, NaN becomes None, and an image becomes a path."""
    if isinstance(cell, str):
        return _decoded(cell, feature)
    if isinstance(cell, int) and hasattr(feature, "int2str"):
        return feature.int2str(cell) if cell >= 0 else None  # -1 is "no label"
    if isinstance(cell, list):
        return [_plain(item, getattr(feature, "feature", None)) for item in cell]
    if isinstance(cell, float) and math.isnan(cell):
        return None
    if isinstance(cell, dict):
        if cell.keys() - {"path"} == {"bytes"} and isinstance(cell["bytes"], bytes | None):
            return cached_image(cell["bytes"]) if cell["bytes"] else cell.get("path")
        return _decoded(cell, feature)
    if isinstance(cell, bytes):
        try:
            return cell.decode()  # some writers store text as plain bytes
        except UnicodeDecodeError:
            return cached_image(cell)
    return cell


def _decoded(cell: Any, feature: Any) -> Any:
    """Parse the cell's `Json` features, at any depth."""
    if isinstance(cell, str) and getattr(feature, "_type", None) == "Json":
        return json.loads(cell, parse_constant=lambda _: None)
    if isinstance(cell, list):
        return [_decoded(item, getattr(feature, "feature", None)) for item in cell]
    if isinstance(cell, dict) and isinstance(feature, dict):
        return {key: _decoded(item, feature.get(key)) for key, item in cell.items()}
    return cell
