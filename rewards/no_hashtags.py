"""Minus the share of a comment's words that are hashtags, which are a cheap way to sound sarcastic."""

from typing import Any

import regex


def reward(prompts: list[Any], completions: list[Any], **kwargs: Any) -> list[float | None]:
    texts = [entry if isinstance(entry, str) else entry[0]["content"] for entry in completions]  # a chat has messages
    return [-len(regex.findall(r"# ?\w+", text)) / max(len(regex.findall(r"\w+", text)), 1) for text in texts]
