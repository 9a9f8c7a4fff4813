"""What a table's cell holds, whichever kind of file it came from."""

import json
import re
import unicodedata
from datetime import date, time, timedelta
from typing import Any

from visp_trl.errors import UserError

MAX_CELL_LENGTH = 100_000

Cells = dict[str, Any]
Rows = list[tuple[str, Cells]]
"""Each row's place in its file, such as `row 7`, and its cells by column."""

_NO_BREAK_SPACE = re.compile("[\u00a0\u2007\u202f]")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_INVISIBLE = "\0\u200b\u2060\ufeff"


class SpreadsheetError(str):
    """What a spreadsheet left in place of a value, such as #NAME?."""


class FormattedValue(str):
    """A workbook's number, date or switch as the spreadsheet shows it."""

    value: bool | float | date | time | timedelta
    """What the cell holds."""


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not trimmed(cell))


def is_message(value: object) -> bool:
    """Whether a value is one turn of a chat, in ChatML's keys or in ShareGPT's."""
    return isinstance(value, dict) and (value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"})


def trimmed(text: str) -> str:
    return text.strip().strip(_INVISIBLE).strip()


def fold(name: str) -> str:
    """The form in which names of columns and splits are compared."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", trimmed(name)).casefold())


def plain_spaces(text: str) -> str:
    """Replace non-breaking spaces, which pasted text has and a tokenizer takes for other characters."""
    return _NO_BREAK_SPACE.sub(" ", text)


def whole_characters(text: str) -> str:
    """Drop the half of an emoji that is left where a text was cut, which no encoding can write."""
    return _HALF_CHARACTER.sub("", text)


def cell_text(name: str, cell: object) -> str:
    """The text of a cell in the column `name`. A list, an object or a spreadsheet error is refused."""
    if isinstance(cell, list | dict):
        raise UserError(f"`{name}` must be text, not a list or an object. If it holds something else, rename it")
    if isinstance(cell, SpreadsheetError):
        raise UserError(f"`{name}` holds the spreadsheet error {cell}")
    return str(cell)


def as_text(cell: object) -> str:
    """Any cell as a prompt shows it: a flat list with commas between its items, and anything deeper as JSON."""
    if isinstance(cell, list | tuple) and all(isinstance(item, str | int | float) for item in cell):
        cell = ", ".join(map(str, cell))
    elif isinstance(cell, list | tuple | dict):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    return "" if cell is None else plain_spaces(whole_characters(str(cell))).strip()


def id_key(cell: object) -> str:
    """The form in which ids are compared: a column of numbers with a gap in it exports 101 as 101.0."""
    return re.sub(r"^(\d+)\.0+$", r"\1", trimmed(str(cell)))
