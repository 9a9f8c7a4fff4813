"""The paper's prompt."""

from collections.abc import Collection, Mapping
from typing import Any

# The target leads, so cutting a long prompt at its end takes the extras first.
_LABELS = {"ocr": "OCR text", "caption": "Image caption", "objects": "Objects in image"}


def build_prompt(row: Mapping[str, Any], parts: Collection[str]) -> str:
    pieces = [f"The target of sarcasm is {row['target']}. Write a sarcastic comment based on this."]
    for part, label in _LABELS.items():
        value = row.get(part) if part in parts else None
        text = value if isinstance(value, str) else ", ".join(dict.fromkeys(value or ()))
        if text.strip():
            pieces.append(f"{label}: {text}")
    return " ".join(" ".join(pieces).split())
