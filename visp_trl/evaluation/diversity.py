"""How varied a set of completions is."""

import math
from collections import Counter
from collections.abc import Sequence

from visp_trl.data.text import ngrams, words


def distinct_n(texts: Sequence[str], n: int) -> float:
    """Distinct word n-grams over all of them, or NaN if there are none. It falls as the set grows."""
    grams = [gram for text in texts for gram in ngrams(words(text), n)]
    return len(set(grams)) / len(grams) if grams else math.nan


def commonest_opening(texts: Sequence[str]) -> tuple[str, float]:
    """The commonest first three words, and the share of completions that start with them."""
    opening, count = Counter(" ".join(words(text)[:3]) for text in texts).most_common(1)[0]
    return opening, count / len(texts)
