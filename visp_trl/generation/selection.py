"""Best-of-k selection."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from visp_trl.data.rows import Row
from visp_trl.generation.writing import Comments
from visp_trl.scoring.mix import RewardMix

# A ranker that saw the reference comment could pick by likeness to it.
HIDDEN_FROM_RANKER = ("text",)


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float | None = None
    """The ranker's weighted total; None if nothing ranked it."""
    rewards: dict[str, float | None] = field(default_factory=dict)


def rank(
    ranker: RewardMix | None, rows: Sequence[Row], prompts: Sequence[str], comments: Comments
) -> list[list[Candidate]]:
    """Each post's candidates, best first."""
    candidates = [Candidate(text) for text in comments.texts]
    if ranker is not None:
        total, parts = ranker.score(rows, prompts, comments.texts, comments.ids, HIDDEN_FROM_RANKER)
        candidates = [
            Candidate(
                text, total[at], {name: None if math.isnan(part[at]) else part[at] for name, part in parts.items()}
            )
            for at, text in enumerate(comments.texts)
        ]
    return [
        sorted(candidates[start : start + comments.k], key=lambda candidate: -(candidate.score or 0))
        for start in range(0, len(candidates), comments.k)
    ]
