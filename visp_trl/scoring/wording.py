"""Rewards that read a comment's words, and need no model."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import Any

from visp_trl.data.controls import WORD_RANGES
from visp_trl.data.tables.cells import as_text
from visp_trl.data.text import ngrams, words
from visp_trl.errors import UserError
from visp_trl.sarcasm.synthetic import rated_comments
from visp_trl.scoring.calling import also_for_trl
from visp_trl.scoring.columns import Reads

Grams = list[Counter[tuple[str, ...]]]

_PHRASE = 3
_ORDERS = (1, 2, 3, 4)
_CIDER_SIGMA = 6
_WORDS_FOR_FULL_PENALTY = 10


@also_for_trl
def sentiment_incongruity(completions: list[str], **columns: Any) -> list[float]:
    """Half the gap between VADER's polarity of the comment and that of its target, OCR text and caption."""
    parts = [columns[name] for name in ("target", "ocr", "caption") if name in columns]
    situations = [" ".join(as_text(part[index]) for part in parts) for index in range(len(completions))]
    polarity = {text: _vader().polarity_scores(text)["compound"] for text in {*completions, *situations}}
    return [abs(polarity[text] - polarity[scene]) / 2 for text, scene in zip(completions, situations, strict=True)]


@also_for_trl
def freshness(completions: list[str], **_: Any) -> list[float]:
    """Minus how often the presets' policies use its word pairs: the mean of log(1 + uses in a thousand comments)."""
    uses = _worn_pairs()
    return [-fmean([math.log1p(uses.get(pair, 0)) for pair in _pairs(text)] or [0]) for text in completions]


@cache
def _worn_pairs() -> dict[tuple[str, ...], float]:
    """In whichever rated set uses a pair most. It counts once for each picture after the first that has it."""
    worn: dict[tuple[str, ...], float] = {}
    for pictures in rated_comments():
        uses = Counter(pair for own in pictures for pair in set().union(*map(_pairs, own)))
        comments = sum(map(len, pictures))
        worn |= {pair: max(worn.get(pair, 0), 1000 * (count - 1) / comments) for pair, count in uses.items()}
    return worn


def _pairs(text: str) -> set[tuple[str, ...]]:
    return set(pairwise(words(text)))


def coverage_of(column: str) -> Callable[..., list[float]]:
    @also_for_trl
    def coverage(completions: list[str], **columns: Any) -> list[float]:
        """The share of the column's words that the comment holds."""
        wanted = [set(words(as_text(text))) for text in columns.get(column, ()) if as_text(text)]
        if len(wanted) < len(completions):
            raise UserError(f"The reward `coverage` needs a `{column}` in every row.")
        return [len(own & set(words(text))) / max(len(own), 1) for text, own in zip(completions, wanted, strict=True)]

    vars(coverage)["reads"] = Reads(required=frozenset([column]))
    return coverage


def length_between(min_words: int | None, max_words: int | None) -> Callable[..., list[float]]:
    if max_words is not None and (min_words or 0) > max_words:
        raise UserError("The option `min_words` of `length_fit` is above its `max_words`. Swap them.")

    @also_for_trl
    def length_fit(completions: list[str], asked_length: Sequence[str | None] = (), **_: Any) -> list[float]:
        """Minus a tenth for each word by which a comment misses those limits, or else its prompt's, down to -1."""
        scores = []
        for text, asked in zip(completions, asked_length or [None] * len(completions), strict=True):
            count = len(words(text))
            fewest, most = WORD_RANGES.get(asked or "any", (count, count))
            fewest, most = fewest if min_words is None else min_words, most if max_words is None else max_words
            scores.append(-min(max(fewest - count, count - most, 0) / _WORDS_FOR_FULL_PENALTY, 1))
        return scores

    return length_fit


coverage, length_fit = coverage_of("target"), length_between(None, None)


@also_for_trl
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


@also_for_trl
def consensus(prompts: list[str], completions: list[str], **columns: Any) -> list[float | None]:
    """A comment's mean n-gram F1 with the post's other comments. Taking the highest is minimum Bayes risk."""
    return _mean_likeness(_f1, prompts, completions, columns)


@also_for_trl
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
