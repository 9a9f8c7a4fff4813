"""Systems that learn nothing. A score means little until it beats theirs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.data.text import words
from visp_trl.evaluation.columns import column, having

TEMPLATE = "i just love {}. thanks <user> for the great day!"
_COSINES_AT_ONCE = 2**20
FLOORS = {
    "echo": "the target alone",
    "template": "one fixed sentence around the target",
    "fixed": "one sentence for every picture",
    "nearest": "the training comment with the most similar target",
    "typical": "the most typical training comment, for every picture",
}


def floor_comments(rows: Sequence[Row], training: Sequence[Row], sarcasm: bool = True) -> dict[str, list[str]]:
    """Those floors for which the posts have what it takes."""
    targets, has_targets = column(rows, "target"), having(rows, "target").all()
    floors = {"echo": targets} if has_targets else {}
    if has_targets and sarcasm:
        floors["template"] = [TEMPLATE.format(target) for target in targets]
    else:
        floors["fixed"] = [fixed_sentence(sarcasm)] * len(rows)
    if commented := [post for post in training if post.get("text")]:
        if has_targets:
            floors["nearest"] = _nearest(rows, commented)
        else:
            floors["typical"] = [_typical(column(commented, "text"))] * len(rows)
    return floors


def fixed_sentence(sarcasm: bool) -> str:
    return "Oh great, just what I needed today." if sarcasm else "A photo of an everyday scene."


def _nearest(rows: Sequence[Row], training: Sequence[Row]) -> list[str]:
    """The comment of the training post with the most similar target and OCR text, by TF-IDF."""

    def documents(posts: Sequence[Row]) -> list[str]:
        return [f"{post.get('target') or ''} {post.get('ocr') or ''}" for post in posts]

    vectorizer = _tf_idf()
    known, asked = vectorizer.fit_transform(documents(training)).T.tocsr(), vectorizer.transform(documents(rows))
    size = max(1, _COSINES_AT_ONCE // len(training))
    blocks = ((asked[start : start + size] @ known).toarray() for start in range(0, len(rows), size))
    return [training[index]["text"] for cosines in blocks for index in cosines.argmax(1)]


def _typical(texts: Sequence[str]) -> str:
    """The text with the highest mean cosine to all of them."""
    vectors = _tf_idf().fit_transform(texts)
    return texts[int(np.argmax(vectors @ np.asarray(vectors.mean(0)).ravel()))]


def _tf_idf() -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(analyzer=lambda document: words(document) or [document])
