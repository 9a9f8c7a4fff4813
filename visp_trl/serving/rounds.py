"""One press of Write: the post, its comments, and which of them the user prefers."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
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
    post: Row
    comments: list[Candidate]
    """Best first, each text once. Empty if all were withheld."""
    withheld_note: str = ""
    """How many were withheld as toxic, if the model withholds."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    picked: int | None = None
    typed: set[str] = field(default_factory=set)

    @property
    def usable(self) -> list[int]:
        """The places of the comments that can be a side of a pair."""
        return [place for place, comment in enumerate(self.comments) if as_stored(comment.text)]

    def pick(self, place: int, feedback: FeedbackFile) -> None:
        """Its rival is the one that the model would have given in its stead."""
        rivals = [other for other in self.usable if other != place]
        if self.picked is not None:
            raise UserError("You have picked one of these comments already.")
        if place not in self.usable or not rivals:
            raise UserError("There is nothing to compare that comment with. Type a better one, or write more.")
        feedback.add(self.post, self.comments[place].text, self.comments[rivals[0]].text)
        self.picked = place

    def improve(self, text: str, feedback: FeedbackFile) -> None:
        """Its rival is the comment that the user picked, or else the top one."""
        text = as_stored(text)
        if not text:
            raise UserError("Type a better comment first.")
        if text in self.typed:
            raise UserError("That comment is saved already.")
        if text in [as_stored(comment.text) for comment in self.comments]:
            raise UserError("The model wrote that comment too. Type a different one.")
        if not self.usable:
            raise UserError("The model wrote nothing to compare it with. Write again.")
        feedback.add(self.post, text, self.comments[self.usable[0] if self.picked is None else self.picked].text)
        self.typed.add(text)


@dataclass
class Press:
    """What the page held when Write was pressed, and then what came of it."""

    picture: Path | None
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


def write_round(
    generator: SarcasmGenerator, picture: Path, fields: Mapping[str, str], k: int, controls: Mapping[str, str]
) -> Round:
    processor = generator.processor
    post: Row = {"image": str(picture)} | {name: as_stored(text) for name, text in fields.items()}
    if empty := [name for name, required in typed_fields(processor).items() if required and not post[name]]:
        raise UserError(f"The {empty[0]} is empty, and this model's prompt needs it.")
    if processor.overlong([post]):
        raise UserError(f"What you typed does not fit in a prompt of {processor.max_prompt_length} tokens. Shorten it.")
    (post,) = fill_context([post], processor.extractors, generator.model.device, keep=False)
    # Samples that no reward ranks are given one to a row.
    rows, k = (k, 1) if generator.ranker is None and processor.decoding.method == "sample" else (1, k)
    written = generator.batch([post] * rows, k=k, length=controls.get("length"), strength=controls.get("strength"))
    comments: dict[str, Candidate] = {}
    for candidates in written:
        for one in candidates:
            comments.setdefault(as_stored(one.text), one)
    asked = {control_column(control): label for control, label in controls.items() if label != "any"}
    note = withheld_note(sum(own.withheld for own in written), sum(own.generated for own in written))
    return Round(post | asked, list(comments.values()), "" if generator.toxicity_filter is None else note)
