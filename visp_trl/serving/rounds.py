"""One press of the Write button: its completions, and which of them the user prefers."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from visp_trl.data.controls import control_column
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.completions import OnProgress
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate, withheld_note
from visp_trl.serving.feedback import FeedbackFile, as_stored
from visp_trl.serving.prompts import with_context


@dataclass
class Round:
    """The completions generated for one request, and the feedback given on them. The browser keeps it."""

    row: Row
    candidates: list[Candidate]
    """Best first, each text once. Empty if all were filtered out."""
    withheld_note: str = ""
    """Says how many were filtered out as toxic, if the model has a filter."""
    picked: int | None = None
    typed: list[tuple[str, str]] = field(default_factory=list)
    """The saved pairs whose chosen side the user typed."""

    @property
    def usable(self) -> list[int]:
        """The indices of the completions that are not empty, and so can be a side of a pair."""
        return [index for index, candidate in enumerate(self.candidates) if as_stored(candidate.text)]

    def pick(self, index: int, feedback: FeedbackFile) -> None:
        """Save that completion as chosen over the one that the model would have given in its stead."""
        if self.picked is not None:
            raise UserError("You have picked one of these comments already.")
        feedback.add(self.row, *self._pair_for(index))
        self.picked = index

    def undo_pick(self, feedback: FeedbackFile) -> None:
        if self.picked is not None:
            feedback.remove(self.row, *self._pair_for(self.picked))
            self.picked = None

    def improve(self, text: str, feedback: FeedbackFile) -> None:
        """Save the user's text as chosen over the completion that they picked, or else over the top one."""
        text = as_stored(text)
        if not text:
            raise UserError("Type a better comment first.")
        if text in dict(self.typed):
            raise UserError("That comment is saved already.")
        if text in [as_stored(candidate.text) for candidate in self.candidates]:
            raise UserError("The model wrote that comment too. Type a different one.")
        if not self.usable:
            raise UserError("The model wrote nothing to compare it with. Write again.")
        pair = text, self.candidates[self.usable[0] if self.picked is None else self.picked].text
        feedback.add(self.row, *pair)
        self.typed.append(pair)

    def undo_typed(self, index: int, feedback: FeedbackFile) -> None:
        feedback.remove(self.row, *self.typed[index])
        del self.typed[index]

    def _pair_for(self, index: int) -> tuple[str, str]:
        rivals = [other for other in self.usable if other != index]
        if index not in self.usable or not rivals:
            raise UserError("There is nothing to compare that comment with. Type a better one, or write more.")
        return self.candidates[index].text, self.candidates[rivals[0]].text


def generate_round(
    generator: SarcasmGenerator,
    row: Row,
    k: int,
    controls: Mapping[Any, str],
    on_progress: OnProgress | None = None,
) -> Round:
    """Generate k completions for a row, with or without a ranker."""
    row = with_context(row, generator)
    decoding = replace(generator.decoding(k=1, **controls), k=k)
    (candidates,) = generator.select(
        *generator.generate([row], decoding, secrets.randbits(32), on_progress=on_progress)
    )
    by_text: dict[str, Candidate] = {}
    for candidate in candidates:
        by_text.setdefault(as_stored(candidate.text), candidate)
    asked = {control_column(control): label for control, label in controls.items() if label != "any"}
    note = withheld_note(candidates.withheld, candidates.generated) if candidates.is_filtered else ""
    return Round(row | asked, list(by_text.values()), note)
