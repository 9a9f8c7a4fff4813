"""Systems that learn nothing. A score means little until it beats theirs."""

from collections.abc import Sequence

from visp_trl.data.rows import Row
from visp_trl.data.text import words

TEMPLATE = "i just love {}. thanks <user> for the great day!"


def floor_comments(rows: Sequence[Row], training: Sequence[Row]) -> dict[str, list[str]]:
    floors = {"echo": [row["target"] for row in rows], "template": [TEMPLATE.format(row["target"]) for row in rows]}
    return floors | ({"nearest": _nearest(rows, training)} if training else {})


def _nearest(rows: Sequence[Row], training: Sequence[Row]) -> list[str]:
    """The comment of the training post with the most similar target and OCR text, by TF-IDF."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.metrics import pairwise_distances_argmin

    def documents(posts: Sequence[Row]) -> list[str]:
        return [f"{post['target']} {post.get('ocr') or ''}" for post in posts]

    vectorizer = TfidfVectorizer(analyzer=lambda document: words(document) or [document])
    known = vectorizer.fit_transform(documents(training))
    nearest = pairwise_distances_argmin(vectorizer.transform(documents(rows)), known, metric="cosine")
    return [training[index]["text"] for index in nearest]
