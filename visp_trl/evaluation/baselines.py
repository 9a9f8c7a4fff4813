"""Trivial baselines: systems that learn nothing. A score means little until it beats theirs."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from visp_trl.data.rows import Row, column, having
from visp_trl.data.tables.cells import as_text
from visp_trl.data.task import Task
from visp_trl.data.text import words

if TYPE_CHECKING:
    from sklearn.feature_extraction.text import TfidfVectorizer

BASELINES = {
    "commonest": "the most frequent training answer, for every example",
    "echo": "the target alone",
    "fixed": "one sentence for every example",
    "nearest": "the training completion with the most similar target",
    "typical": "the most typical training completion, for every example",
}
"""What each shared baseline gives, in a report's words."""

_COSINES_AT_ONCE = 2**20


def trivial_baselines(rows: Sequence[Row], training: Sequence[Row], task: Task) -> dict[str, list[str]]:
    """The shared baselines for which the rows have the columns, and the task's.

    Args:
        rows: The examples to score on.
        training: The training examples, whose reference completions a baseline may copy.
        task: Adds its baselines.

    Returns:
        By each baseline's name, one completion for each row.
    """
    has_targets = having(rows, "target").all()
    baselines = ({"echo": column(rows, "target")} if has_targets else {}) | task.baselines(rows, training)
    if referenced := [row for row in training if row.get("text")]:
        if has_targets:
            baselines["nearest"] = _nearest(rows, referenced)
        else:
            baselines["typical"] = [_typical(column(referenced, "text"))] * len(rows)
    return baselines


def answer_baselines(
    rows: Sequence[Row], training: Sequence[Row], task: Task, columns: Sequence[str]
) -> dict[str, list[str]]:
    """What `trivial_baselines` gives, for a task whose right answers are in `columns`."""
    baselines = {name: texts for name, texts in task.baselines(rows, training).items() if name != "fixed"}
    if answered := [row for row in training if any(answer_of(row, columns))]:
        counts = Counter(answer_of(row, columns) for row in answered)
        commonest = max(answered, key=lambda row: counts[answer_of(row, columns)])
        baselines["commonest"] = [commonest.get("text") or _as_completion(commonest, columns)] * len(rows)
    return baselines


def answer_of(row: Row, columns: Sequence[str]) -> tuple[str, ...]:
    """The text of the row's cells in the answer's columns."""
    return tuple(as_text(row.get(name)) for name in columns)


def _as_completion(row: Row, columns: Sequence[str]) -> str:
    """The answer of a row with no reference: its cell, the first of a list of accepted ones, or JSON of several."""
    if len(columns) > 1:
        return json.dumps({name: row.get(name) for name in columns}, ensure_ascii=False, default=str)
    cell = row[columns[0]]
    return as_text(cell[0] if isinstance(cell, list) and cell else cell)


def _nearest(rows: Sequence[Row], training: Sequence[Row]) -> list[str]:
    """The reference of the training example with the most similar target and OCR text, by TF-IDF."""

    def documents(examples: Sequence[Row]) -> list[str]:
        return [f"{row.get('target') or ''} {row.get('ocr') or ''}" for row in examples]

    vectorizer = _tf_idf()
    keys, queries = vectorizer.fit_transform(documents(training)).T.tocsr(), vectorizer.transform(documents(rows))
    size = max(1, _COSINES_AT_ONCE // len(training))
    blocks = ((queries[start : start + size] @ keys).toarray() for start in range(0, len(rows), size))
    return [training[index]["text"] for cosines in blocks for index in cosines.argmax(1)]


def _typical(texts: Sequence[str]) -> str:
    """The text with the highest mean cosine to all of them."""
    vectors = _tf_idf().fit_transform(texts)
    return texts[int(np.argmax(vectors @ np.asarray(vectors.mean(0)).ravel()))]


def _tf_idf() -> "TfidfVectorizer":
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import

    return TfidfVectorizer(analyzer=lambda document: words(document) or [document])
