"""An example as a row: its special columns, and the check that lists every bad row of a table at once."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from visp_trl.data.images import image_problem
from visp_trl.data.listing import listed
from visp_trl.data.tables.cells import MAX_CELL_LENGTH, as_text, cell_text, fold, is_blank, plain_spaces, trimmed
from visp_trl.data.tables.reading import Record
from visp_trl.data.tables.user_split import SPLIT_NAMES, has_split
from visp_trl.errors import UserError
from visp_trl.settings.nesting import TOO_DEEP, is_too_deep

logger = logging.getLogger(__name__)

Row = dict[str, Any]

OTHER_TEXTS = "other_texts"
"""A column of further reference completions for the same prompt, which SFT learns beside `text`."""
LINKED_BY = "linked_by"
"""The column in which `visp prepare` notes that the user asked for a laxer split, with one of the next values."""
BY_TEXT, BY_QUESTION, BY_NOTHING = "text", "question", "nothing"
ASKED = "_asked"
"""In a row with no image, the cells that a prompt template shows, by which the leak checks know its question."""
PAIR = ("chosen", "rejected")

_ALWAYS_TEXT = ("id", "image", "target", "split")
_USUALLY_TEXT = ("text", "ocr", "caption")
_BETWEEN_NAMES = re.compile("[,;\u060c\u061b\u3001\uff0c\uff1b]")  # Arabic and Chinese have their own commas


def completions_of(row: Row) -> list[str]:
    """The completions that a model would learn from the row. A stock `rejected` would link all rows, so it is none."""
    return [row[name] for name in ("text", "chosen") if row.get(name) and isinstance(row[name], str)]


def images_of(row: Mapping[str, Any]) -> list[Any]:
    """A row's images in order. It keeps one in `image`, and several in `images`. A table's are absolute paths."""
    if row.get("image"):
        return [row["image"]]
    return list(row["images"]) if isinstance(row.get("images"), list | tuple) else []


def with_images(row: Mapping[str, Any], images: Sequence[Any]) -> Row:
    """A copy of the row that has these images in place of its own."""
    cells = {"images": list(images)} if len(images) > 1 else {"image": images[0]} if images else {}
    return {name: cell for name, cell in row.items() if name in cells or name not in ("image", "images")} | cells


def own_images(row: Row) -> list[str]:
    """The row's images, unless they are borrowed. A borrowed one says nothing about its row."""
    return [] if row.get("borrowed") is True else images_of(row)


def has_own_image(row: Row) -> bool:
    return bool(own_images(row))


def clean_rows(
    records: Sequence[Record],
    required: Collection[str],
    *,
    skip_bad_rows: bool = False,
    finish: Callable[[Row], None] | None = None,
    offers_optional_target: bool = False,
) -> list[Row]:
    """Check a table's records, and refuse all the bad ones in one message.

    Args:
        records: The records as they were read.
        required: The columns that every row must fill.
        skip_bad_rows: Whether to leave out bad rows, with a warning.
        finish: Changes a row in place, or refuses it with a `UserError`.
        offers_optional_target: Whether the message may suggest `--optional_target`.

    Returns:
        Rows with string ids, absolute image paths and canonical split names.
    """
    rows, problems = [], []
    places: dict[str, str] = {}
    check_image = cache(image_problem)
    if has_split(record.cells for record in records):
        required = [*required, "split"]
    for number, record in enumerate(tqdm(records, desc="Checking rows", delay=2, leave=False), 1):
        row = dict(record.cells)
        try:
            if record.problem:
                raise UserError(record.problem)
            _clean_cells(row, required)
            if row.get("image"):
                row["image"] = image_path(record.folder, str(record.cells["image"]))
            elif several := images_of(row):
                row["images"] = [image_path(record.folder, str(typed)) for typed in several]
            row["id"] = row.get("id") or f"row-{number}"
            if finish:
                finish(row)
            if problem := next(filter(None, map(check_image, images_of(row))), None):
                raise UserError(problem)
            if places.setdefault(row["id"], record.place) != record.place:
                raise UserError(f"id {row['id']} is also that of {places[row['id']]}")
            rows.append(row)
        except UserError as error:
            problems.append(f"  {record.place}: {error}")
    if problems:
        listing = f"{len(problems)} of {len(records)} rows cannot be used:\n" + listed(problems)
        if not (skip_bad_rows and rows):
            advice = f"Correct them{', or pass --skip_bad_rows to leave them out' if rows else ''}."
            if offers_optional_target and any(problem.endswith("`target` is empty") for problem in problems):
                advice += " If a post with no target asks for a comment on its picture, pass --optional_target."
            if len(records) > 1 and not rows and all(problem.endswith("does not exist") for problem in problems):
                folder = records[0].folder.absolute()
                advice = f"No image was found, so the folder may be wrong: the table's paths start from {folder}."
            raise UserError(f"{listing}\n{advice}")
        logger.warning("%s\nThey are left out, as asked.", listing)
    return rows


def image_path(folder: str | Path, typed: str) -> str:
    """The absolute path that a cell names. Spaces around the name are dropped, unless the file has them."""
    start, name = Path(folder).absolute(), trimmed(typed).replace("\\", "/")
    paths = [str(start / spelling) for spelling in (typed, name, f" {name}")]
    return next(filter(os.path.isfile, paths), paths[1])


def _clean_cells(row: Row, required: Collection[str]) -> None:
    """Clean a row in place. A column that need not be text is left as it is, since the run may never read it."""
    for name, cell in row.items():
        if isinstance(cell, list | dict) and is_too_deep(cell):
            raise UserError(f"`{name}` {TOO_DEEP}")
        is_text = name in _ALWAYS_TEXT or (name == "text" and name in required)
        is_text |= name in _USUALLY_TEXT and not isinstance(cell, list | dict)
        if (is_text or name in required) and len(str(cell)) > MAX_CELL_LENGTH:
            raise UserError(f"`{name}` is over the limit of {MAX_CELL_LENGTH:,} characters")
        if is_text and cell is not None:
            text = trimmed(cell_text(name, cell))
            row[name] = text if name in ("id", "image") else plain_spaces(text)
    if blank := [name for name in required if is_blank(row.get(name))]:
        if blank[0] == "image" and images_of(row):
            raise UserError(f"it has {len(images_of(row))} images, and only a --policy_model takes several")
        hint = ": the row has a prompt, and no answer of the assistant's" * (blank[0] == "text" and "prompt" in row)
        raise UserError(f"`{blank[0]}` is empty{hint}")
    if isinstance(row.get("objects"), str):
        row["objects"] = object_names(row["objects"])
    split = row.pop("split", None)
    if split:
        if fold(split) not in SPLIT_NAMES:
            raise UserError(f"split {split!r} is not train, validation or test")
        row["split"] = SPLIT_NAMES[fold(split)]


def object_names(cell: str) -> list[str] | str:
    """Split text such as `dog, ball` or `['dog', 'ball']` into names. A count, or a list of boxes, stays as it is."""
    names = plain_spaces(cell_text("objects", cell)).strip().strip("[]")
    if re.search(r"[{\[]", names) or re.fullmatch(r"[\d\s.,-]+", names):
        return cell
    return [name for piece in _BETWEEN_NAMES.split(names) if (name := piece.strip(" '\"").strip())]


def column(rows: Sequence[Row], name: str) -> list[str]:
    """The text of each row's cell, or "" where it has none."""
    return [as_text(row.get(name)) for row in rows]


def having(rows: Sequence[Row], name: str) -> np.ndarray:
    """A mask of the rows whose cell is not empty."""
    return np.array([bool(cell) for cell in column(rows, name)], bool)
