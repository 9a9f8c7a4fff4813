"""Check a table's rows, and list every bad one at once."""

import json
import logging
import re
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from visp_trl.data.cells import MAX_CELL_LENGTH, cell_text, fold, is_blank, plain_spaces, trimmed
from visp_trl.data.images import image_problem
from visp_trl.data.table_sources import SPLIT_NAMES
from visp_trl.data.tables import Record
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)

Row = dict[str, Any]

_BETWEEN_NAMES = re.compile("[,;\u060c\u061b\u3001\uff0c\uff1b]")  # Arabic and Chinese have their own commas


def clean_rows(
    records: Sequence[Record],
    required: Collection[str],
    *,
    images: str | Path | None = None,
    skip_bad_rows: bool = False,
    finish: Callable[[Row], None] | None = None,
    offers_optional_target: bool = False,
) -> list[Row]:
    """Rows with string ids, absolute image paths and canonical splits. `finish` may change a row or refuse it."""
    rows, problems = [], []
    places: dict[str, str] = {}
    check_image = cache(image_problem)
    has_splits = any(not is_blank(record.cells.get("split")) for record in records)
    for number, record in enumerate(tqdm(records, desc="Checking rows", delay=2, leave=False), 1):
        row = dict(record.cells)
        try:
            _clean_cells(row, [*required, "split"] if has_splits else required)
            if row.get("image"):
                row["image"] = str(Path(images or record.folder).absolute() / row["image"].replace("\\", "/"))
            row["id"] = row.get("id") or f"row-{number}"
            if finish:
                finish(row)
            if row.get("image") and (problem := check_image(row["image"])):
                raise UserError(problem)
            if places.setdefault(row["id"], record.place) != record.place:
                raise UserError(f"id {row['id']} is also that of {places[row['id']]}")
            rows.append(row)
        except UserError as error:
            problems.append(f"  {record.place}: {error}")
    if problems:
        listing = f"{len(problems)} of {len(records)} rows cannot be used:\n" + "\n".join(problems)
        if not (skip_bad_rows and rows):
            advice = f"Correct them{', or pass --skip_bad_rows to leave them out' if rows else ''}."
            if offers_optional_target and any(problem.endswith("`target` is empty") for problem in problems):
                advice += " If a post with no target asks for a comment on its picture, pass --optional_target."
            raise UserError(f"{listing}\n{advice}")
        logger.warning("%s\nThey are left out, as asked.", listing)
    return rows


def _clean_cells(row: Row, required: Collection[str]) -> None:
    for name, cell in row.items():
        if len(str(cell)) > MAX_CELL_LENGTH:
            raise UserError(f"`{name}` is over the limit of {MAX_CELL_LENGTH:,} characters")
    for name in ("id", "image", "target", "text", "split", "ocr", "caption"):
        if row.get(name) is not None:
            text = trimmed(cell_text(name, row[name]))
            row[name] = text if name in ("id", "image") else plain_spaces(text)
    if blank := [name for name in required if is_blank(row.get(name))]:
        raise UserError(f"`{blank[0]}` is empty")
    if row.get("objects") is not None:
        row["objects"] = _object_names(row["objects"])
    split = row.pop("split", None)
    if split:
        if fold(split) not in SPLIT_NAMES:
            raise UserError(f"split {split!r} is not train, validation or test")
        row["split"] = SPLIT_NAMES[fold(split)]


def _object_names(cell: Any) -> list[str]:
    """From a list, or from text such as `dog, ball` or `['dog', 'ball']`."""
    if isinstance(cell, str):
        listed = plain_spaces(cell_text("objects", cell)).strip().strip("[]")
        cell = [name.strip(" '\"") for name in _BETWEEN_NAMES.split(listed)]
    if not isinstance(cell, list) or not all(isinstance(name, str) for name in cell):
        raise UserError("`objects` must be a list of names")
    return list(dict.fromkeys(name.strip() for name in cell if name.strip()))


def to_dataset(rows: Sequence[Row], columns: Sequence[str]) -> Any:
    """A `datasets.Dataset`. A column of mixed types is kept as text."""
    import pyarrow
    from datasets import Dataset

    table = {}
    for name in columns:
        cells = [row.get(name) for row in rows]
        try:
            pyarrow.array(cells)
        except (pyarrow.ArrowException, OverflowError):
            cells = [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells]
        table[name] = cells
    return Dataset.from_dict(table)
