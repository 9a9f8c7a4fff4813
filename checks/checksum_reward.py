"""A reward that tells apart even the completions of a model with random weights."""

import zlib


def reward(completions: list[str], **_: object) -> list[float]:
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]
