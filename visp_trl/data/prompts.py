"""The paper's prompt, and our controls."""

from collections.abc import Collection, Mapping
from typing import Any

# Saved control vectors are in this order.
CONTROL_LABELS = (
    ("length", "short"),
    ("length", "medium"),
    ("length", "long"),
    ("strength", "mild"),
    ("strength", "strong"),
)

# The target leads, so cutting a long prompt at its end takes the extras first.
_LABELS = {"ocr": "OCR text", "caption": "Image caption", "objects": "Objects in image"}


def control_column(control: str) -> str:
    return f"asked_{control}"


def asked_labels(row: Mapping[str, Any], controls: Collection[str]) -> list[bool]:
    return [control in controls and row.get(control_column(control)) == label for control, label in CONTROL_LABELS]


def build_prompt(row: Mapping[str, Any], parts: Collection[str], controls: Collection[str] = ()) -> str:
    pieces = [f"The target of sarcasm is {row['target']}. Write a sarcastic comment based on this."]
    for control in sorted(controls):
        if (asked := row.get(control_column(control)) or "any") != "any":
            pieces.append(f"{control.title()}: {asked}.")
    for part, label in _LABELS.items():
        value = row.get(part) if part in parts else None
        text = value if isinstance(value, str) else ", ".join(dict.fromkeys(value or ()))
        if text.strip():
            pieces.append(f"{label}: {text}")
    return " ".join(" ".join(pieces).split())
