"""Best-of-k selection."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from visp_trl.data.rows import Row
from visp_trl.generation.writing import Comments
from visp_trl.scoring.mix import RewardMix, or_none


@dataclass(frozen=True)
class Candidate:
    text: str
    score: float | None = None
    """The ranker's weighted total; None, which ranks last, if no reward applies."""
    rewards: dict[str, float | None] = field(default_factory=dict)


def rank(
    ranker: RewardMix | None, rows: Sequence[Row], prompts: Sequence[str], comments: Comments
) -> list[list[Candidate]]:
    """Each post's candidates, best first. `rows` must be `as_at_inference` leaves them."""
    candidates = [Candidate(text) for text in comments.texts]
    if ranker is not None:
        scores = ranker.score(rows, prompts, comments.texts, comments.ids)
        candidates = [
            Candidate(text, or_none(scores.total[at]), {name: or_none(part[at]) for name, part in scores.parts.items()})
            for at, text in enumerate(comments.texts)
        ]
    return [
        sorted(
            candidates[start : start + comments.k],
            key=lambda candidate: (candidate.score is None, -(candidate.score or 0)),
        )
        for start in range(0, len(candidates), comments.k)
    ]
