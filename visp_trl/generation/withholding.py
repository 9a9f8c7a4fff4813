"""Leave out the comments that are flagged as toxic, and count them."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from visp_trl.errors import UserError
from visp_trl.generation.selection import Candidate
from visp_trl.scoring.toxicity_filter import ToxicityFilter


class Candidates(list[Candidate]):
    """A post's comments, best first. `withheld` counts those that were left out as toxic."""

    def __init__(self, shown: Iterable[Candidate] = (), withheld: int = 0, is_filtered: bool = False) -> None:
        super().__init__(shown)
        self.withheld, self.is_filtered = withheld, is_filtered

    @property
    def written(self) -> int:
        return len(self) + self.withheld

    def best(self) -> Candidate:
        if not self:
            raise UserError(
                f"{withheld_note(self.withheld, self.written)} None is left. Write others (--decoding sample, with "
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


def withhold(toxicity_filter: ToxicityFilter | None, ranked: Sequence[Sequence[Candidate]]) -> list[Candidates]:
    """After ranking, so that a reward which compares a post's comments scores them as it does in a report."""
    if toxicity_filter is None:
        return [Candidates(own) for own in ranked]
    texts = [one.text for own in ranked for one in own]
    flagged = {text for text, is_flagged in zip(texts, toxicity_filter.flags(texts), strict=True) if is_flagged}
    shown = [[one for one in own if one.text not in flagged] for own in ranked]
    return [Candidates(kept, len(own) - len(kept), is_filtered=True) for own, kept in zip(ranked, shown, strict=True)]


def withheld_note(withheld: int, written: int) -> str:
    return f"Withheld as toxic: {withheld} of {written} comment{'' if written == 1 else 's'}."
