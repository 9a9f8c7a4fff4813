"""The prompt: the paper's wording or the user's template, and our controls."""

from collections.abc import Collection, Mapping
from string import Formatter
from typing import Any

from visp_trl.data.cells import whole_characters
from visp_trl.data.controls import control_column

# The target leads, so cutting a long prompt at its end takes the extras first.
_LABELS = {"ocr": "OCR text", "caption": "Image caption", "objects": "Objects in image"}


def build_prompt(
    row: Mapping[str, Any], parts: Collection[str], controls: Collection[str] = (), template: str | None = None
) -> str:
    """`parts` are those of OCR text, caption and objects to show. A template places them itself."""
    cells = {name: _as_text(cell) for name, cell in row.items() if name in parts or name not in _LABELS}
    if template is not None:
        pieces = ["".join(text + cells.get(field or "", "") for text, field, _, _ in Formatter().parse(template))]
    elif cells.get("target"):
        pieces = [f"The target of sarcasm is {cells['target']}. Write a sarcastic comment based on this."]
    else:
        pieces = ["Write a sarcastic comment on this picture."]
    for control in sorted(controls):
        if (asked := row.get(control_column(control)) or "any") != "any":
            pieces.append(f"{control.title()}: {asked}.")
    if template is not None:
        return " ".join(pieces).strip()
    pieces += [f"{label}: {cells[part]}" for part, label in _LABELS.items() if cells.get(part)]
    return " ".join(pieces)


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | tuple):
        cell = ", ".join(dict.fromkeys(map(str, cell)))
    return "" if cell is None else " ".join(whole_characters(str(cell)).split())
