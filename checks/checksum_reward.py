"""A reward that tells apart even the comments of a model with random weights."""

import zlib
from typing import Any


def reward(completions: list[str], **_: Any) -> list[float]:
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]
