"""Best-of-k selection: rank each row's completions, and filter out the toxic ones."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import compress
from typing import Any

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.completions import Completions, generate_completions
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.processor import Decoding
from visp_trl.scoring.toxicity_filter import ToxicityFilter
from visp_trl.scoring.weighted_sum import WeightedSum, or_none


@dataclass(frozen=True)
class Candidate:
    """A completion and its scores.

    Attributes:
        text: The completion.
        score: The ranker's weighted sum. It is None, which ranks last, if there is no ranker or no reward applies.
        rewards: Each reward's unweighted score, by the reward's name; None where it does not apply.
    """

    text: str
    score: float | None = None
    rewards: dict[str, float | None] = field(default_factory=dict)


class Candidates(list[Candidate]):
    """One row's completions, as a list of `Candidate` with the best first.

    Attributes:
        withheld: How many more were generated, and filtered out as toxic.
        is_filtered: Whether a toxicity filter has seen them.
    """

    def __init__(self, shown: Iterable[Candidate] = (), withheld: int = 0, is_filtered: bool = False) -> None:
        super().__init__(shown)
        self.withheld, self.is_filtered = withheld, is_filtered

    @property
    def generated(self) -> int:
        return len(self) + self.withheld

    def best(self) -> Candidate:
        """The first candidate. Raises `UserError` if all were filtered out."""
        if not self:
            raise UserError(
                f"{withheld_note(self.withheld, self.generated)} None is left. Write others (--decoding sample, with "
                "another --seed or a larger --k), or pass --show_toxic."
            )
        return self[0]

    def as_prediction(self, with_candidates: bool = False) -> dict[str, Any]:
        """The JSON that `visp generate` gives for a row."""
        record: dict[str, Any] = {"prediction": self[0].text if self else ""}
        if self.is_filtered:  # a count of 0 would say that the completions had passed a filter
            record["withheld"] = self.withheld
        if with_candidates:
            record["candidates"] = [asdict(candidate) for candidate in self]
        return record


def rank(
    ranker: WeightedSum | None, rows: Sequence[Row], prompts: Sequence[Any], completions: Completions
) -> list[list[Candidate]]:
    """Score each row's completions, and sort them best first. Pass `rows` as `as_at_inference` leaves them."""
    candidates, k = [Candidate(text) for text in completions.texts], completions.k
    if ranker is not None:
        scores = ranker.score(rows, prompts, completions.texts, completions.ids)
        for index, text in enumerate(completions.texts):
            rewards = {name: or_none(part[index]) for name, part in scores.parts.items()}
            candidates[index] = Candidate(text, or_none(scores.total[index]), rewards)
    return [sorted(candidates[start : start + k], key=_best_first) for start in range(0, len(candidates), k)]


def _best_first(candidate: Candidate) -> tuple[bool, float]:
    return candidate.score is None, -(candidate.score or 0)


def single_samples(
    encoder: PromptEncoder, reward: WeightedSum | None, rows: Sequence[Row], seed: int
) -> tuple[Completions, list[Candidate]]:
    """Draw one plain sample (temperature 1, no top-k) for each row, and score it."""
    samples = generate_completions(encoder, rows, Decoding(k=1), seed, encoder.precision)
    ranked = rank(reward, rows, [encoder.processor.reward_prompt(row) for row in rows], samples)
    return samples, [candidate for (candidate,) in ranked]


def filter_toxic(toxicity_filter: ToxicityFilter | None, ranked: Sequence[Sequence[Candidate]]) -> list[Candidates]:
    """Remove the candidates that the filter flags, and count them.

    Call it after `rank`, so that a reward which compares a row's completions scores them as it does in a report.
    """
    if toxicity_filter is None:
        return [Candidates(group) for group in ranked]
    texts = [candidate.text for group in ranked for candidate in group]
    flagged = set(compress(texts, toxicity_filter.flags(texts)))
    shown = [[candidate for candidate in group if candidate.text not in flagged] for group in ranked]
    return [
        Candidates(kept, len(group) - len(kept), is_filtered=True) for group, kept in zip(ranked, shown, strict=True)
    ]


def withheld_note(withheld: int, generated: int) -> str:
    return f"Withheld as toxic: {withheld} of {generated} comment{'' if generated == 1 else 's'}."
