"""Undo the tokenisation of a published table, such as MSTI or MORE+."""

import html
import re

from visp_trl.data.text import EMOJI_CODE

_JOINS = [
    (re.compile(pattern, re.IGNORECASE), joined)
    for pattern, joined in (
        (r"([\w>]) ?(['’]) ?(s|t|m|d|re|ve|ll)\b(?!['’])", r"\1\2\3"),
        (r"(\w) (n['’]t)\b", r"\1\2"),
        (r"\b(y) '(all)\b", r"\1'\2"),
        (r"(^|\s)([#@]) (?=[\w<])", r"\1\2"),
        (r"(^|\s)([$£€]) (?=\d|<num>)", r"\1\2"),
        (r"(\d|<num>) %", r"\1%"),
        (r"([(\[“]) ", r"\1"),
        (r" ([)\]”…])", r"\1"),
        (r'" ?([^"]*?) ?"', r'"\1"'),
        (r"(^|\s)' ?([^']+?) '(?=\W|$)", r"\1'\2'"),
        (r"(?<=\w) / (?=\w)", "/"),
        (r"(?<!['’])\b([a-z])\. (?=[a-z]\.)", r"\1."),
        (r"- -", "--"),
        (r"(\s#)+$", ""),
    )
]


def paper_spelling(text: str) -> str:
    """The paper's cleaning: no outer quotes, and no space before punctuation."""
    text = " ".join(text.split())
    if len(text) > 1 and text[0] == text[-1] and (text[0] == "'" or (text[0] == '"' and text.count('"') == 2)):
        text = text[1:-1].strip()
    return re.sub(r" (?=[.,!?]|[;:](?! ?[-)(]))", "", text)


def natural_spelling(text: str) -> str:
    """The text as a person would post it. Emoji codes go, as they have no published key; `<num>` stays."""
    text = paper_spelling(html.unescape(EMOJI_CODE.sub(" ", paper_spelling(text))))
    for pattern, joined in _JOINS:
        text = pattern.sub(joined, text)
    return text.replace("<user>", "@user").strip()
