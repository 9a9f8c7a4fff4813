"""Build a row's prompt from the task's instruction or the user's template, the controls and the image's context."""

from collections.abc import Collection, Mapping
from string import Formatter
from typing import Any

from visp_trl.data.controls import control_column
from visp_trl.data.messages import request_of
from visp_trl.data.prompt_templates import on_one_line
from visp_trl.data.tables.cells import as_text
from visp_trl.data.task import Task, load_task

# The instruction leads, so cutting a long prompt at its end takes these first.
_LABELS = {"ocr": "OCR text", "caption": "Image caption", "objects": "Objects in image"}


def build_prompt(
    row: Mapping[str, Any],
    parts: Collection[str],
    controls: Collection[str] = (),
    template: str | None = None,
    task: Task | None = None,
) -> str:
    """The text that the policy reads beside the row's image.

    Args:
        row: The example.
        parts: Which of OCR text, caption and objects to show. A template places them itself.
        controls: The controls that the policy was taught.
        template: The prompt, with columns in braces.
        task: Gives the instruction where there is no template. By default the default task.
    """
    cells = {name: cell for name, cell in row.items() if name in parts or name not in _LABELS}
    cells["prompt"] = request_of(row)
    asked = {control: row.get(control_column(control)) or "any" for control in sorted(controls)}
    requests = [f"{control.title()}: {value}." for control, value in asked.items() if value != "any"]
    if template is not None:
        filled = "".join(text + as_text(cells.get(field or "")) for text, field, _, _ in Formatter().parse(template))
        return " ".join([filled, *requests]).strip()
    context = [f"{label}: {text}" for part, label in _LABELS.items() if (text := on_one_line(cells.get(part)))]
    return " ".join([(task or load_task()).prompt(cells), *requests, *context])
