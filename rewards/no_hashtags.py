"""Minus the share of a comment's words that are hashtags, which are a cheap way to sound sarcastic."""

import re
from typing import Any


def reward(prompts: list[str], completions: list[str], **kwargs: Any) -> list[float | None]:
    return [-len(re.findall(r"# ?\w+", text)) / max(len(re.findall(r"\w+", text)), 1) for text in completions]
