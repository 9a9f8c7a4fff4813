"""Minus the share of a comment's words that are hashtags, which are a cheap way to sound sarcastic."""

from typing import Any

import regex


def reward(prompts: list[str], completions: list[str], **kwargs: Any) -> list[float | None]:
    return [-len(regex.findall(r"# ?\w+", text)) / max(len(regex.findall(r"\w+", text)), 1) for text in completions]
