"""Rewards for answering a receipt with JSON of its date and total."""

import json
from difflib import SequenceMatcher


def parsed(text: str) -> dict[str, object]:
    """The answer's two fields, or nothing unless the whole text is JSON with just those."""
    try:
        answer = json.loads(text)
    except ValueError:
        return {}
    return answer if isinstance(answer, dict) and answer.keys() == {"date", "total"} else {}


def fields_right(completions: list[str], date: list[str], total: list[str], **_: object) -> list[float]:
    answers = zip(map(parsed, completions), date, total, strict=True)
    return [((answer.get("date") == day) + (answer.get("total") == paid)) / 2 for answer, day, paid in answers]


def valid_json(completions: list[str], **_: object) -> list[bool]:
    return [bool(parsed(text)) for text in completions]


def likeness(completions: list[str], text: list[str], **_: object) -> list[float]:
    """Pays for coming close, so that a model that is never right still has something to climb."""
    return [SequenceMatcher(None, *pair).ratio() for pair in zip(completions, text, strict=True)]
