"""Compare posts by their words, whichever way a source tokenised them."""

import re
import unicodedata

EMOJI_CODE = re.compile(r"emoji_\d+")
_HASHTAG = re.compile(r"#\s*\w*")
_WORD = re.compile(r"[^\W_]+")


def words(text: str) -> list[str]:
    """Lower-cased words, with punctuation dropped."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def text_key(text: str) -> str:
    """Equal for two copies of a post that differ in case, spacing, punctuation, emoji or closing hashtags."""
    plain = EMOJI_CODE.sub(" ", text.replace("<user>", "@user"))
    end = len(plain)
    for tag in reversed(list(_HASHTAG.finditer(plain))):
        if words(plain[tag.end() : end]):
            break
        end = tag.start()
    return "".join(words(plain[:end])) or "".join(words(plain)) or text.strip()
