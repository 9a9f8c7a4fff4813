"""Turn a detector's sarcastic posts, which have no target, into more examples for SFT."""

import random
import re
from collections.abc import Mapping, Sequence
from itertools import groupby

from visp_trl.data.labelled import matcher, read_sarcastic_texts
from visp_trl.data.rows import Row
from visp_trl.data.spelling import natural_spelling, paper_spelling
from visp_trl.errors import UserError

_TARGET_WORDS = 3
_MAX_WORDS = 60


def extra_posts(source: str, posts: Mapping[str, Sequence[Row]], seed: int) -> list[Row]:
    """Those of its training split that are none of `posts`. Each gets a phrase of its own text as its target, and
    borrows a training post's picture."""
    is_known = matcher([post for split in posts.values() for post in split])
    choice, images = random.Random(seed).choice, [post["image"] for post in posts["train"]]
    # The model should learn one spelling, and only the published one has `<user>`.
    spell = paper_spelling if any("<user>" in post["text"] for post in posts["train"]) else natural_spelling
    rows = [
        {"id": f"extra-{row['id']}", "text": spell(row["text"]), "target": choice(phrases), "image": choice(images)}
        for row in read_sarcastic_texts(source)
        if not is_known(row) and len(row["text"].split()) <= _MAX_WORDS and (phrases := _subjects(row["text"]))
    ]
    if not rows:
        raise UserError(f"--extra_text {source} has no sarcastic training post that --data lacks.")
    return rows


def _subjects(text: str) -> list[str]:
    """The longest runs of content words, cut to their last few, where an English phrase has its head."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    def is_content(token: str) -> bool:
        return token.isalpha() and 2 < len(token) < 20 and token.lower() not in ENGLISH_STOP_WORDS

    tokens = re.findall(r"<\w+>|[\w']+|\S", text)
    runs = [list(run)[-_TARGET_WORDS:] for content, run in groupby(tokens, is_content) if content]
    longest = max(map(len, runs), default=0)
    return [" ".join(run) for run in runs if len(run) >= min(longest, 2)]
