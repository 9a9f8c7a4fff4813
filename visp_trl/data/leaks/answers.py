"""Keep a reference completion out of its own prompt, where a model would score well by copying it."""

import logging
import re
from collections.abc import Sequence

from visp_trl.data.listing import listed
from visp_trl.data.rows import Row, completions_of
from visp_trl.data.tables.cells import as_text
from visp_trl.data.text import letters_key, words

logger = logging.getLogger(__name__)

_READ_FROM_IMAGE = ("ocr", "caption")
_MIN_WORDS_TO_LEAK = 3


def without_answer_leakage(rows: Sequence[Row]) -> list[Row]:
    """Empty the `leaking_parts` of each row, with a warning. `fill_context` does this for the tasks that ask for it."""
    found = [leaking_parts(row) for row in rows]
    if ids := [str(row.get("id")) for row, parts in zip(rows, found, strict=True) if parts]:
        message = "The reference is inside its own OCR text or caption in %d rows, which go without it: %s"
        logger.warning(message, len(ids), listed(ids, ", "))
    return [row | dict.fromkeys(parts, "") for row, parts in zip(rows, found, strict=True)]


def leaking_parts(row: Row) -> list[str]:
    """Which of `ocr` and `caption` hold the row's completion. Spaces are ignored, since OCR often loses them."""
    return sorted({part for completion in completions_of(row) for part in _parts_with(completion, row)}, reverse=True)


def _parts_with(completion: str, row: Row) -> list[str]:
    parts = {part: as_text(row[part]) for part in _READ_FROM_IMAGE if row.get(part)}
    if not parts or len(words(completion)) < _MIN_WORDS_TO_LEAK:
        return []
    # A word or two before the hashtags would be in many an image by chance.
    is_long = len(words(re.sub(r"#\s*\S+", " ", completion))) >= _MIN_WORDS_TO_LEAK
    answer = letters_key(completion) if is_long else "".join(words(completion))
    return [part for part, read in parts.items() if answer in "".join(words(read)) or answer in letters_key(read)]
