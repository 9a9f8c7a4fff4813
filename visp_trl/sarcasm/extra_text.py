"""Turn a detector's sarcastic posts, which have no target, into more examples for SFT."""

import random
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import regex

from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.rows import Row
from visp_trl.data.spelling import natural_spelling, paper_spelling
from visp_trl.data.text import spaced_words
from visp_trl.errors import UserError
from visp_trl.sarcasm.dip.data import labelled_rows, read_texts, sarcastic_training

_TARGET_WORDS = 3
MAX_WORDS = 60


def extra_posts(source: str, posts: Mapping[str, Sequence[Row]], seed: int) -> list[Row]:
    """Examples made of the sarcastic training posts in `source` that are none of `posts`, in either spelling."""
    known = ExampleHashes.of(post for split in posts.values() for post in split)
    texts = sarcastic_training(labelled_rows(read_texts(source)))
    respelt = [row | {"text": natural_spelling(row["text"])} for row in texts]
    new = [row for row, *found in zip(texts, known.match(texts), known.match(respelt), strict=True) if not any(found)]
    if not (rows := as_posts(new, posts["train"], seed, subjects)):
        raise UserError(f"--extra_text {source} has no sarcastic training post that --data lacks.")
    return rows


def as_posts(
    texts: Sequence[Row], training: Sequence[Row], seed: int, subjects_of: Callable[[str], list[str]]
) -> list[Row]:
    """Make examples of texts: each gets a phrase of its own as its target, and borrows a training post's picture."""
    choice, images = random.Random(seed).choice, [post["image"] for post in training]
    # The model should learn one spelling, and only the published one has `<user>`.
    spell = paper_spelling if any("<user>" in post["text"] for post in training) else natural_spelling
    return [
        {"id": f"extra-{row['id']}", "text": spell(row["text"]), "target": choice(phrases), "image": choice(images)}
        for row in texts
        if (phrases := subjects_of(row["text"]))
    ]


def subjects(text: str) -> list[str]:
    """The phrases of a text that could be its target. A very long text has none."""
    tokens = regex.findall(r"<\w+>|[\w']+|\S", text) if len(spaced_words(text)) <= MAX_WORDS else []
    return content_phrases(tokens, regex.compile(r"\p{L}[\p{L}\p{M}]*").fullmatch)


def content_phrases(tokens: Sequence[str], is_word: Callable[[str], object]) -> list[str]:
    """The longest runs of content words, cut to their last few, where an English phrase has its head."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    def is_content(token: str) -> bool:
        return bool(is_word(token)) and 2 < len(token) < 20 and token.lower() not in ENGLISH_STOP_WORDS

    runs = [list(run)[-_TARGET_WORDS:] for content, run in groupby(tokens, is_content) if content]
    longest = max(map(len, runs), default=0)
    return [" ".join(run) for run in runs if len(run) >= min(longest, 2)]
