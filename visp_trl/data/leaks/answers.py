"""Keep a sarcastic row's completion out of its own prompt."""

import logging
import re
from collections.abc import Sequence

from visp_trl.data.leaks.near_duplicates import completions_of
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import as_text
from visp_trl.data.task import is_sarcasm
from visp_trl.data.text import letters_key, words

logger = logging.getLogger(__name__)

_READ_FROM_PICTURE = ("ocr", "caption")
_MIN_WORDS_TO_LEAK = 3


def giveaways(row: Row) -> list[str]:
    """The parts that hold the row's completion. Spaces are ignored, since OCR often loses them."""
    return sorted({part for comment in completions_of(row) for part in _parts_with(comment, row)}, reverse=True)


def _parts_with(comment: str, row: Row) -> list[str]:
    parts = {part: as_text(row[part]) for part in _READ_FROM_PICTURE if row.get(part)}
    if not parts or len(words(comment)) < _MIN_WORDS_TO_LEAK:
        return []
    # A word or two before the hashtags would be in many an image by chance.
    is_long = len(words(re.sub(r"#\s*\S+", " ", comment))) >= _MIN_WORDS_TO_LEAK
    answer = letters_key(comment) if is_long else "".join(words(comment))
    return [part for part, read in parts.items() if answer in "".join(words(read)) or answer in letters_key(read)]


def without_giveaways(rows: Sequence[Row], prompt_template: str | None = None) -> list[Row]:
    """The rows with each such part emptied, if the prompt asks for sarcasm: a model would score well by copying it.

    In any other task, such as reading a receipt, the answer may well belong in what is read from the image.
    """
    if not is_sarcasm(prompt_template):
        return list(rows)
    found = [giveaways(row) for row in rows]
    if ids := [str(row.get("id")) for row, parts in zip(rows, found, strict=True) if parts]:
        logger.warning(
            "The comment is inside its own OCR text or caption in %d posts, which go without it: %s",
            *(len(ids), listed(ids, ", ")),
        )
    return [row | dict.fromkeys(parts, "") for row, parts in zip(rows, found, strict=True)]
