"""The prompt: the paper's wording or the user's template, and our controls."""

from collections.abc import Collection, Mapping
from string import Formatter
from typing import Any

from visp_trl.data.controls import control_column
from visp_trl.data.tables.cells import as_text

# The target leads, so cutting a long prompt at its end takes the extras first.
_LABELS = {"ocr": "OCR text", "caption": "Image caption", "objects": "Objects in image"}


def build_prompt(
    row: Mapping[str, Any], parts: Collection[str], controls: Collection[str] = (), template: str | None = None
) -> str:
    """`parts` are those of OCR text, caption and objects to show. A template places them itself."""
    cells = {name: cell for name, cell in row.items() if name in parts or name not in _LABELS}
    if template is not None:
        parsed = Formatter().parse(template)
        pieces = ["".join(text + as_text(cells.get(field or "")) for text, field, _, _ in parsed)]
    elif target := _on_one_line(cells.get("target")):
        pieces = [f"The target of sarcasm is {target}. Write a sarcastic comment based on this."]
    else:
        pieces = ["Write a sarcastic comment on this picture."]
    for control in sorted(controls):
        if (asked := row.get(control_column(control)) or "any") != "any":
            pieces.append(f"{control.title()}: {asked}.")
    if template is not None:
        return " ".join(pieces).strip()
    pieces += [f"{label}: {text}" for part, label in _LABELS.items() if (text := _on_one_line(cells.get(part)))]
    return " ".join(pieces)


def _on_one_line(cell: Any) -> str:
    """The paper's prompt is one line that names each object once, and saved models were trained on that."""
    distinct = list(dict.fromkeys(map(as_text, cell))) if isinstance(cell, list | tuple) else cell
    return " ".join(as_text(distinct).split())
