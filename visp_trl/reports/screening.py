"""Keep the texts that a model's toxicity filter flags out of its report and rating sheet."""

from collections.abc import Sequence

from visp_trl.data.rows import Row
from visp_trl.generation.selection import Candidates
from visp_trl.scoring.toxicity_filter import ToxicityFilter

WITHHELD = "(withheld as toxic)"


class Screen:
    """Replaces each flagged text that a report would quote, and counts them. With no filter, all pass."""

    def __init__(self, toxicity_filter: ToxicityFilter | None) -> None:
        self.toxicity_filter, self.is_flagged = toxicity_filter, {WITHHELD: False}

    def __call__(self, text: str) -> str:
        if self.toxicity_filter and text not in self.is_flagged:
            (self.is_flagged[text],) = self.toxicity_filter.flags([text])
        return WITHHELD if self.is_flagged.get(text) else text

    @property
    def count(self) -> int:
        """How many distinct texts were flagged."""
        return sum(self.is_flagged.values())


def best_shown(candidates: Candidates) -> str:
    """The best candidate that the filter left, or a note that it left none."""
    return candidates[0].text if candidates else WITHHELD


def without_toxic_rows(
    toxicity_filter: ToxicityFilter, rows: Sequence[Row], systems: dict[str, list[str]]
) -> tuple[list[Row], dict[str, list[str]]]:
    """Drop each row whose target or any completion is flagged. It goes for every system, so the rest stay paired."""
    targets = [row.get("target") or "" for row in rows]
    flags = zip(*map(toxicity_filter.flags, [targets, *systems.values()]), strict=True)
    kept = [index for index, row_flags in enumerate(flags) if not any(row_flags)]
    return [rows[index] for index in kept], {name: [texts[index] for index in kept] for name, texts in systems.items()}
