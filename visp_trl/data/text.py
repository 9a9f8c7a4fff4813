"""Compare rows by their words, in any script and whichever way a source tokenised them."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import regex

EMOJI_CODE = re.compile(r"emoji_\d+")

# Chinese, Japanese, Thai and its neighbours put no space between words, so each character stands for one.
_UNSPACED = r"[[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}]&&[\p{L}\p{N}]]"
_LETTER = rf"[[\p{{L}}\p{{N}}]--{_UNSPACED}]"
_PICTOGRAPH = r"[[\p{Extended_Pictographic}\p{Regional_Indicator}]--[©®]]"

_UNSPACED_CHARACTER = regex.compile(_UNSPACED, regex.V1)
_LATIN = regex.compile(r"\p{Latin}")
_EMOJI = regex.compile(_PICTOGRAPH, regex.V1)
_WORD = regex.compile(rf"{_LETTER}[{_LETTER}\p{{M}}]*|{_UNSPACED}\p{{M}}*|(?={_PICTOGRAPH})\X", regex.V1)
_INSIDE_A_WORD = regex.compile(rf"(?<=[{_LETTER}\p{{M}}]){_LETTER}|\p{{M}}", regex.V1)
# Variation selectors, and joiners inside a word, change only how it is drawn.
_DRAWING_HINTS = regex.compile(r"[\ufe0e\ufe0f]|(?<=[\p{L}\p{M}])[\u200c\u200d](?=\p{L})")
# In the middle of unspaced text, a # closes a topic, and the sentence goes on after it.
_HASHTAG = regex.compile(rf"(?<!\S)#\s*[\p{{L}}\p{{N}}\p{{M}}_]*|#\s*[{_LETTER}\p{{M}}_]*", regex.V1)

_DASHES = str.maketrans("\u2212\u2013", "--")
_THOUSANDS_COMMA = re.compile(r"(?<=\d)(,| , )(?=\d{3}\b)")
# An operator between digits, a sign, a currency or percent sign beside digits, and digits with their decimal point.
_NUMBER_PART = regex.compile(
    r"(?<=\d ?)[-+*/\u00d7\u00f7\u2044^:<=>](?= ?\d)|(?<![\p{Latin}\p{N}-])-(?=\p{Sc}?\.?\d)"
    r"|\p{Sc}(?= ?-?\d)|(?<=\d ?)[\p{Sc}%]|(?:(?<![\w.])\.)?\d+(?:\.\d+)*"
)


def words(text: str) -> list[str]:
    """Lower-cased words and emoji, with punctuation dropped."""
    return _WORD.findall(_DRAWING_HINTS.sub("", unicodedata.normalize("NFKC", text).casefold()))


def spaced_words(text: str) -> list[str]:
    """Words as the paper counts them: what stands between spaces, or each character of a script without them."""
    return [word for piece in text.split() for word in (words(piece) if _UNSPACED_CHARACTER.search(piece) else [piece])]


def splits_a_word(text: str, place: int) -> bool:
    """Whether a cut before `place` would fall inside a word."""
    return bool(_INSIDE_A_WORD.match(text, place))


def is_latin(word: str) -> bool:
    """Whether the word is ASCII, or has a Latin letter."""
    return word.isascii() or bool(_LATIN.search(word))


def ngrams(tokens: Sequence[str], n: int) -> list[tuple[str, ...]]:
    """Every run of `n` tokens, in order."""
    return [tuple(tokens[start : start + n]) for start in range(len(tokens) - n + 1)]


def text_key(text: str) -> str:
    """A key for matching texts, which ignores case, spacing, punctuation, closing hashtags and emoji beside words.

    Sources drop or encode emoji, and a row that lost them is still a leak. A number keeps its sign and its point.
    """
    spelt = unicodedata.normalize("NFKC", compared_part(text)).translate(_DASHES)
    numbers = _NUMBER_PART.findall(_THOUSANDS_COMMA.sub("", spelt))
    return " ".join([letters_key(text), *numbers])


def letters_key(text: str) -> str:
    """The letters and digits of `text_key` alone, by which one text is found inside another.

    Releases up to 0.2.0 stored hashes of this. It is `text_key` for a text with no digit, and no text's `text_key`
    otherwise, so one set may hold hashes of both.
    """
    plain = compared_part(text)
    return _letters(plain) or "".join(words(plain)) or text.strip()


def _letters(text: str) -> str:
    return "".join(word for word in words(text) if not _EMOJI.match(word))


def compared_part(text: str, hashtag: Any = _HASHTAG, letters: Callable[[str], str] = _letters) -> str:
    """The text without emoji codes, and without closing hashtags unless it has no other `letters`."""
    plain = EMOJI_CODE.sub(" ", text.replace("<user>", "@user"))
    end = len(plain)
    for tag in reversed(list(hashtag.finditer(plain))):
        if letters(plain[tag.end() : end]):
            break
        end = tag.start()
    return plain[:end] if end < len(plain) and letters(plain[:end]) else plain


def copy_key(text: str) -> str:
    """The key by which a row is dropped as a copy: `text_key`, except that another emoji makes another text."""
    return text_key(text) + "".join(word for word in words(text) if _EMOJI.match(word))


def judge_spelling(text: str) -> str:
    """One spelling for the judge's training and its use, without the hashtags that give the label away."""
    text = re.sub(r"# ?(irony|ironic|sarcasm|sarcastic|not)\b", " ", EMOJI_CODE.sub(" ", text), flags=re.IGNORECASE)
    return " ".join(text.replace("<user>", "@user").replace("# ", "#").replace(" '", "'").lower().split())


# Some sources put a space after the sign. `#1` and `C#` are no hashtags.
_HASHTAG_WORD = regex.compile(r"(?<!\w)# ?\d*[[\p{L}_]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]\w*", regex.V1)


def plain_text(text: str) -> str:
    """The text without case, punctuation and hashtags. A text of hashtags alone keeps their words."""
    text = EMOJI_CODE.sub(" ", text)
    return " ".join(words(_HASHTAG_WORD.sub(" ", text)) or words(text))


def as_read_by(config: Any, texts: Sequence[str]) -> list[str]:
    """The texts as a model reads them: as `plain_text`, if its config says that it learnt from that."""
    return [plain_text(text) for text in texts] if getattr(config, "plain_text", False) else list(texts)
