"""Rewards that read a comment's words, and need no model."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from visp_trl.data.controls import WORD_RANGES
from visp_trl.data.text import ngrams, words
from visp_trl.errors import UserError

Grams = list[Counter[tuple[str, ...]]]

_PHRASE = 3
_ORDERS = (1, 2, 3, 4)
_CIDER_SIGMA = 6
_WORDS_FOR_FULL_PENALTY = 10


def sentiment_incongruity(completions: list[str], **columns: Any) -> list[float]:
    """Half the gap between VADER's polarity of the comment and that of its target, OCR text and caption."""
    parts = [columns[name] for name in ("target", "ocr", "caption") if name in columns]
    situations = [" ".join(part[index] or "" for part in parts) for index in range(len(completions))]
    polarity = {text: _vader().polarity_scores(text)["compound"] for text in {*completions, *situations}}
    return [abs(polarity[text] - polarity[scene]) / 2 for text, scene in zip(completions, situations, strict=True)]


def coverage(completions: list[str], target: Sequence[str | None] = (), **_: Any) -> list[float]:
    """The share of the target's words that the comment holds."""
    wanted = [set(words(text)) for text in target if text]
    if len(wanted) < len(completions):
        raise UserError("The reward `coverage` needs a `target` in every row.")
    return [len(own & set(words(text))) / max(len(own), 1) for text, own in zip(completions, wanted, strict=True)]


def length_fit(completions: list[str], asked_length: Sequence[str | None] = (), **_: Any) -> list[float]:
    """Minus a tenth for each word by which a comment misses the length that its prompt asks for, down to -1."""
    scores = []
    for text, asked in zip(completions, asked_length or [None] * len(completions), strict=True):
        count = len(words(text))
        fewest, most = WORD_RANGES.get(asked or "any", (count, count))
        scores.append(-min(max(fewest - count, count - most, 0) / _WORDS_FOR_FULL_PENALTY, 1))
    return scores


def variety(prompts: list[str], completions: list[str], **columns: Any) -> list[float]:
    """Minus two shares: of a comment's word pairs that it repeats, and of other posts that use its commonest phrase."""
    posts, tokens = _by_post(prompts, columns), [words(text) for text in completions]
    phrases = [set(ngrams(own, _PHRASE) or [tuple(own)]) for own in tokens]
    users = Counter(phrase for post in posts for phrase in set().union(*(phrases[index] for index in post)))
    scores = []
    for own, used in zip(tokens, phrases, strict=True):
        pairs = ngrams(own, 2)
        repeated = (len(pairs) - len(set(pairs))) / max(len(pairs), 1)
        stock = (max(users[phrase] for phrase in used) - 1) / max(len(posts) - 1, 1)
        scores.append(-repeated - stock)
    return scores


def consensus(prompts: list[str], completions: list[str], **columns: Any) -> list[float | None]:
    """A comment's mean n-gram F1 with the post's other comments. Taking the highest is minimum Bayes risk."""
    return _mean_likeness(_f1, prompts, completions, columns)


def cider_consensus(prompts: list[str], completions: list[str], **columns: Any) -> list[float | None]:
    """`consensus` by CIDEr-D's formula. It has no document frequencies, which would depend on the other posts."""
    return _mean_likeness(_cider, prompts, completions, columns)


def _mean_likeness(
    likeness: Callable[[Grams, Grams], float], prompts: list[str], completions: list[str], columns: dict[str, Any]
) -> list[float | None]:
    grams = [[Counter(ngrams(words(text), n)) for n in _ORDERS] for text in completions]
    scores: list[float | None] = [None] * len(completions)
    for post in _by_post(prompts, columns):
        for index in post if len(post) > 1 else ():
            scores[index] = fmean(likeness(grams[index], grams[other]) for other in post if other != index)
    return scores


def _f1(own: Grams, other: Grams) -> float:
    return fmean(2 * (a & b).total() / max(a.total() + b.total(), 1) for a, b in zip(own, other, strict=True))


def _cider(own: Grams, other: Grams) -> float:
    cosine = fmean(
        sum(count * b[gram] for gram, count in (a & b).items())
        / (math.hypot(*a.values()) * math.hypot(*b.values()) or 1)
        for a, b in zip(own, other, strict=True)
    )
    return cosine * math.exp(-(((own[0].total() - other[0].total()) / _CIDER_SIGMA) ** 2) / 2)


def _by_post(prompts: Sequence[str], columns: dict[str, Any]) -> list[list[int]]:
    """The places of each post's comments. Two posts may share a prompt, but not an id or an image object too."""
    blank = [None] * len(prompts)
    keys = zip(prompts, columns.get("id", blank), map(id, columns.get("images", blank)), strict=True)
    posts = defaultdict(list)
    for index, key in enumerate(keys):
        posts[key].append(index)
    return list(posts.values())


@cache
def _vader() -> Any:
    from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

    return SentimentIntensityAnalyzer()
