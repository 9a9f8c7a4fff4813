"""The generator's data: an image, a sarcasm target and a reference comment."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from visp_trl.data.rows import Row, clean_rows
from visp_trl.data.splits import by_split
from visp_trl.data.tables import read_table

REQUIRED = ("image", "target", "text")
COLUMNS = ("id", "split", *REQUIRED, "ocr", "caption", "objects")


def read_posts(
    source: str | Path,
    required: Collection[str] = REQUIRED,
    *,
    columns: Mapping[str, str] | None = None,
    images: str | Path | None = None,
    skip_bad_rows: bool = False,
) -> list[Row]:
    """Checked rows, in the table's order."""
    records = read_table(source, required, COLUMNS, columns)
    return clean_rows(records, required, images=images, skip_bad_rows=skip_bad_rows)


def load_posts(
    source: str | Path, *, seed: int = 42, columns: Mapping[str, str] | None = None, skip_bad_rows: bool = False
) -> Any:
    """A `DatasetDict` of `train`, `validation` and `test` from a table, a folder of tables or a Hub data set."""
    return by_split(read_posts(source, columns=columns, skip_bad_rows=skip_bad_rows), seed)
