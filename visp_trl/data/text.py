"""Compare posts by their words, whichever way a source tokenised them."""

import re
import unicodedata
from collections.abc import Sequence

EMOJI_CODE = re.compile(r"emoji_\d+")
_HASHTAG = re.compile(r"#\s*\w*")
_WORD = re.compile(r"[^\W_]+")


def words(text: str) -> list[str]:
    """Lower-cased words, with punctuation dropped."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def ngrams(tokens: Sequence[str], n: int) -> list[tuple[str, ...]]:
    return [tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1)]


def text_key(text: str) -> str:
    """Equal for two copies of a post that differ in case, spacing, punctuation, emoji or closing hashtags."""
    plain = EMOJI_CODE.sub(" ", text.replace("<user>", "@user"))
    end = len(plain)
    for tag in reversed(list(_HASHTAG.finditer(plain))):
        if words(plain[tag.end() : end]):
            break
        end = tag.start()
    return "".join(words(plain[:end])) or "".join(words(plain)) or text.strip()


def judge_spelling(text: str) -> str:
    """One spelling for the judge's training and its use, without the hashtags that give the label away."""
    text = re.sub(r"# ?(irony|ironic|sarcasm|sarcastic|not)\b", " ", EMOJI_CODE.sub(" ", text), flags=re.IGNORECASE)
    return " ".join(text.replace("<user>", "@user").replace("# ", "#").replace(" '", "'").lower().split())
