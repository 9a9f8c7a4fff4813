"""One press of the Write button: its request, the completions, and which of them the user prefers."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from visp_trl.context.extraction import fill_context
from visp_trl.data.controls import control_column
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidate, withheld_note
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.serving.feedback import FeedbackFile, as_stored


@dataclass
class Round:
    """The completions generated for one request, and the feedback given on them."""

    row: Row
    candidates: list[Candidate]
    """Best first, each text once. Empty if all were filtered out."""
    withheld_note: str = ""
    """Says how many were filtered out as toxic, if the model has a filter."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    picked: int | None = None
    typed: set[str] = field(default_factory=set)

    @property
    def usable(self) -> list[int]:
        """The indices of the completions that are not empty, and so can be a side of a pair."""
        return [index for index, candidate in enumerate(self.candidates) if as_stored(candidate.text)]

    def pick(self, index: int, feedback: FeedbackFile) -> None:
        """Save that completion as chosen over the one that the model would have given in its stead."""
        rivals = [other for other in self.usable if other != index]
        if self.picked is not None:
            raise UserError("You have picked one of these comments already.")
        if index not in self.usable or not rivals:
            raise UserError("There is nothing to compare that comment with. Type a better one, or write more.")
        feedback.add(self.row, self.candidates[index].text, self.candidates[rivals[0]].text)
        self.picked = index

    def improve(self, text: str, feedback: FeedbackFile) -> None:
        """Save the user's text as chosen over the completion that they picked, or else over the top one."""
        text = as_stored(text)
        if not text:
            raise UserError("Type a better comment first.")
        if text in self.typed:
            raise UserError("That comment is saved already.")
        if text in [as_stored(candidate.text) for candidate in self.candidates]:
            raise UserError("The model wrote that comment too. Type a different one.")
        if not self.usable:
            raise UserError("The model wrote nothing to compare it with. Write again.")
        feedback.add(self.row, text, self.candidates[self.usable[0] if self.picked is None else self.picked].text)
        self.typed.add(text)


@dataclass
class Request:
    """What the page held when Write was pressed, and then what came of it."""

    image: Path | None
    fields: dict[str, str]
    k: int
    controls: dict[str, str]
    round: Round | None = None
    problem: str = ""

    @property
    def is_waiting(self) -> bool:
        return self.round is None and not self.problem


def typed_fields(processor: PolicyProcessor) -> dict[str, bool]:
    """The parts of the prompt that the user types, and whether each is required."""
    names = ["target"] if processor.prompt_template is None else processor.prompt_columns
    return {name: name != "target" or processor.needs_target for name in names if name != "image"}


def generate_round(
    generator: SarcasmGenerator, image: Path, fields: Mapping[str, str], k: int, controls: Mapping[str, str]
) -> Round:
    """Check what the user typed, and generate k completions for it. Nothing of the image is cached."""
    processor = generator.processor
    row: Row = {"image": str(image)} | {name: as_stored(text) for name, text in fields.items()}
    if empty := [name for name, required in typed_fields(processor).items() if required and not row[name]]:
        raise UserError(f"The {empty[0]} is empty, and this model's prompt needs it.")
    if processor.overlong([row]):
        raise UserError(f"What you typed does not fit in a prompt of {processor.max_prompt_length} tokens. Shorten it.")
    (row,) = fill_context([row], processor.extractors, generator.model.device, task=processor.task, keep=False)
    # Without a ranker the generator samples one completion for a row, so the row is repeated.
    copies, k = (k, 1) if generator.ranker is None and processor.decoding.method == "sample" else (1, k)
    groups = generator.batch([row] * copies, k=k, length=controls.get("length"), strength=controls.get("strength"))
    by_text: dict[str, Candidate] = {}
    for candidate in chain.from_iterable(groups):
        by_text.setdefault(as_stored(candidate.text), candidate)
    asked = {control_column(control): label for control, label in controls.items() if label != "any"}
    note = withheld_note(sum(group.withheld for group in groups), sum(group.generated for group in groups))
    return Round(row | asked, list(by_text.values()), "" if generator.toxicity_filter is None else note)
