"""The one spelling in which a learnt reward reads comments, so that it cannot tell them apart by their typing."""

from collections.abc import Sequence
from typing import Any

import regex

from visp_trl.data.text import EMOJI_CODE, words

# Some sources put a space after the sign. `#1` and `C#` are no hashtags.
_HASHTAG = regex.compile(r"(?<!\w)# ?\d*[[\p{L}_]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]\w*", regex.V1)


def plain_text(text: str) -> str:
    """Without case, punctuation and hashtags. A text of hashtags alone keeps their words."""
    text = EMOJI_CODE.sub(" ", text)
    return " ".join(words(_HASHTAG.sub(" ", text)) or words(text))


def as_read_by(config: Any, texts: Sequence[str]) -> list[str]:
    """A model that learnt from plain text says so in its config."""
    return [plain_text(text) for text in texts] if getattr(config, "plain_text", False) else list(texts)
