"""A model's own chat template, with users' text kept as text."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from visp_trl.errors import UserError
from visp_trl.policies.interface import Picture

_QUESTION, _ANSWER = "question0", "answer0"


@dataclass
class ChatPrompt:
    """One row's whole prompt. It stays on the host, where the model lays out its tokens."""

    ids: Tensor
    picture: Picture


class Chat:
    """A user's turn of a picture and then a text, and the assistant's answer."""

    def __init__(self, processor: Any, name: object) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        if not processor.chat_template:
            raise UserError(f"`{name}` has no chat template. Choose the model's instruction-tuned version.")
        added = self.tokenizer.added_tokens_decoder
        # Some tokens, such as SmolVLM's <global-img>, steer the model without being marked as special.
        self.controls = {
            at: one.content for at, one in added.items() if one.special or re.fullmatch(r"<.+>", one.content)
        }
        self._spellings = re.compile("(?=" + "|".join(map(re.escape, self.controls.values())) + ")")

        asked = processor.apply_chat_template(user_turn(None, _QUESTION), add_generation_prompt=True)
        answer = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]}
        answered = processor.apply_chat_template([*user_turn(None, _QUESTION), answer])
        self.before_answer, _, after_answer = answered.removeprefix(asked).partition(_ANSWER)
        after_picture = asked.partition(processor.image_token)[2]
        before_question, found, self.cue = after_picture.partition(_QUESTION)
        ending = self._ids(after_answer)[:1]
        if not found or self.before_answer.strip() or not ending or ending[0] not in self.controls:
            raise UserError(
                f"The chat template of `{name}` cannot be used: it must put the picture before the text, start the "
                "answer right after its cue, and end it with a token. Choose a version that does not think first."
            )
        self.lead, self.end_token_id = processor.image_token + before_question, ending[0]

    def encode_picture(self, image: Any) -> Picture:
        """The processor's tensors for it, and as `opening` the tokens up to the last that it brings."""
        inputs = self.processor.apply_chat_template(
            user_turn(image, _QUESTION),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        opening = inputs["input_ids"][0, : -len(self.after_picture(_QUESTION))]
        return {name: one for name, one in inputs.items() if name.startswith(("pixel_", "image_"))} | {
            "opening": opening
        }

    def encode_description(self, description: str) -> Picture:
        """Its words go where a picture's tokens would, and the tower has nothing to read."""
        before, after = self._around_picture
        return {"opening": torch.tensor([*before, *self.encode(description), *after]), "states": torch.empty(0)}

    @cached_property
    def _around_picture(self) -> tuple[list[int], list[int]]:
        opening = self.encode_picture(Image.new("RGB", (64, 64)))["opening"]
        places = (opening == opening.mode().values).nonzero()  # the token that is repeated for each patch
        return opening[: places.min()].tolist(), opening[places.max() + 1 :].tolist()

    def after_picture(self, text: str) -> list[int]:
        # The placeholder goes through the tokenizer too, so that what follows is cut up as in the whole prompt.
        return self.encode(text, self.lead, self.cue)[1:]

    def encode(self, text: str, before: str = "", after: str = "") -> list[int]:
        """The tokens of the three together. Where `text` spells a control token, it is tokenised in two pieces."""
        whole = before + text + after
        cuts = [len(before) + match.start() + 1 for match in self._spellings.finditer(text)]
        return [token for start, end in pairwise([0, *cuts, len(whole)]) for token in self._ids(whole[start:end])]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def user_turn(image: Any, text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
