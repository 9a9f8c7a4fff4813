"""How good a sarcasm detector is."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from visp_trl.data.rows import Row

Scorer = Callable[[Sequence[str], Sequence[str]], list[float]]

_PLAIN_RIVALS = 5


def classification_metrics(labels: Sequence[int], scores: Sequence[float]) -> dict[str, float]:
    """Accuracy, F1 of the sarcastic class, and the accuracy of always giving the commoner label."""
    truth, predicted = np.asarray(labels, bool), np.asarray(scores) >= 0.5
    return {
        "accuracy": float((truth == predicted).mean()),
        "f1": float(2 * (truth & predicted).sum() / max(truth.sum() + predicted.sum(), 1)),
        "majority_accuracy": float(max(truth.mean(), 1 - truth.mean())),
    }


def detector_metrics(score: Scorer, rows: Sequence[Row], seed: int) -> dict[str, float]:
    """Measure a detector on labelled rows.

    Beside `classification_metrics`, `same_image_ranking` is how often a sarcastic post, on its own picture, beats a
    plain text on that picture.
    """
    scores = score([row["text"] for row in rows], [row["image"] for row in rows])
    metrics = classification_metrics([row["label"] for row in rows], scores)
    plain = [row["text"] for row in rows if not row["label"]]
    choose = random.Random(seed).sample
    duels = [
        (post_score, row["image"], rival)
        for row, post_score in zip(rows, scores, strict=True)
        if row["label"] and not row.get("borrowed")
        for rival in choose(plain, min(_PLAIN_RIVALS, len(plain)))
    ]
    if duels:
        post_scores, images, rivals = zip(*duels, strict=True)
        margins = np.asarray(post_scores) - np.asarray(score(rivals, images))
        metrics["same_image_ranking"] = float((np.sign(margins).mean() + 1) / 2)
        metrics["same_image_pairs"] = len(duels)
    return metrics | {"posts": len(rows), "borrowed_images": sum(bool(row.get("borrowed")) for row in rows)}
