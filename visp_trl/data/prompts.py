"""The paper's prompt, and our controls."""

import re
import unicodedata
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
_LATIN_WORD = re.compile(r"[a-zà-öø-ÿ]+(?:'[a-z]+)?")
_STATUS_BAR = re.compile(r"\d:\d\d ?[ap]m\b|\b(?:lte|[345]g|o{3,})\b")


def control_column(control: str) -> str:
    return f"asked_{control}"


def asked_labels(row: Mapping[str, Any], controls: Collection[str]) -> list[bool]:
    return [control in controls and row.get(control_column(control)) == label for control, label in CONTROL_LABELS]


def cleaned_ocr(text: str) -> str:
    """Its Latin words in lower case, without numbers, symbols, stray letters or a phone's status bar."""
    found = _LATIN_WORD.findall(
        _STATUS_BAR.sub(" ", unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'"))
    )
    return " ".join(word for word in found if len(word) > 1 or word in "ai")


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
