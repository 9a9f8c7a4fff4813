"""Read JSON Lines, or one JSON list of objects."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from visp_trl.data.tables.cells import Rows, is_message, whole_characters
from visp_trl.errors import UserError, first_line
from visp_trl.settings.nesting import TOO_DEEP

_FIX = "Write one object a line, or one list of objects."


def read_json_table(path: Path, text: str) -> Rows:
    """Parse the `text` of a JSON or JSON Lines file. `path` names it in errors."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if all(line.lstrip().startswith("{") for _, line in lines[:1]) and not _is_one_value(text):
        items = [(f"line {number}", _parse(line, path, number)) for number, line in lines]
    elif isinstance(whole := _parse(text, path, 1), list):
        items = [(f"item {number}", item) for number, item in enumerate(whole, 1)]
    else:
        _refuse_wrapper(path, whole)
        items = [(f"line {lines[0][0]}", whole)]
    for place, item in items:
        if not isinstance(item, dict):
            raise UserError(f"{path} {place} is not an object with one key for each column.")
    return items


def _is_one_value(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _refuse_wrapper(path: Path, whole: object) -> None:
    """Explain an object that holds a table, which would otherwise be read as a single row."""
    if not isinstance(whole, dict) or not whole:
        return
    if any(isinstance(value, list) and any(map(is_message, value)) for value in whole.values()):
        return
    has_text = any(isinstance(whole.get(name), str) for name in ("text", "target", "image", "prediction"))
    lists = [key for key, value in whole.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if lists and not has_text:
        raise UserError(f"{path} has its rows inside the key `{lists[-1]}` of one object. {_FIX}")
    if all(isinstance(value, list | dict) for value in whole.values()):
        raise UserError(f"{path} is one object with a key for each column or row, and not a list of rows. {_FIX}")


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        # Python's own exporters write NaN for a missing value.
        return json.loads(text, parse_constant=lambda _: None, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise UserError(f"{path} line {line + error.lineno - 1} is not valid JSON: {error.msg}. {_FIX}") from None
    except (ValueError, RecursionError) as error:
        place = path if "\n" in text.strip() else f"{path} line {line}"
        cause = f"it {TOO_DEEP}" if isinstance(error, RecursionError) else first_line(error)
        raise UserError(f"{place} cannot be read: {cause}.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = {whole_characters(key): _writable(value) for key, value in pairs}
    if len(cells) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"an object has the key `{key}` twice, the last time as {cells.get(key)!r:.60}")
    return cells


def _writable(value: Any) -> Any:
    if isinstance(value, list):
        return [_writable(item) for item in value]
    return whole_characters(value) if isinstance(value, str) else value
