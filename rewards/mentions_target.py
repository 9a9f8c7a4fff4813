"""The share of the target's words that a comment uses. It shows how to read a column of the data."""

from typing import Any

import regex

FILLERS = {"a", "an", "the", "my", "of", "in", "on", "for", "to", "and", "s"}


def words(text: str) -> set[str]:
    return set(regex.findall(r"\p{Han}|[^\W\p{Han}]+", text.lower())) - FILLERS


def reward(prompts: list[Any], completions: list[Any], target: list[str], **kwargs: Any) -> list[float | None]:
    texts = [entry if isinstance(entry, str) else entry[0]["content"] for entry in completions]  # a chat has messages
    wanted = [words(one) for one in target]
    return [len(own & words(text)) / len(own) if own else None for text, own in zip(texts, wanted, strict=True)]
