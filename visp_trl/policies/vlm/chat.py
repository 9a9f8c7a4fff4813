"""Tokenise prompts in a model's chat template, so that users' text never becomes a control token."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from visp_trl.errors import UserError, first_line
from visp_trl.policies.interface import EncodedImage

_QUESTION, _ANSWER = "question0", "answer0"
_TILE_MARK = re.compile(r"<row_\d+_col_\d+>|<global-img>")
_BLANK_SIZE = (64, 64)


@dataclass
class ChatPrompt:
    """One row's whole prompt. It stays on the host, where the model lays out its tokens."""

    ids: Tensor
    image: EncodedImage


class Chat:
    """Tokenises one exchange: a user's turn of an image and then a text, and the assistant's answer."""

    def __init__(self, processor: Any, name: object) -> None:
        self.processor, self.tokenizer = processor, processor.tokenizer
        processor.chat_template = processor.chat_template or self.tokenizer.chat_template
        if not processor.chat_template:
            raise UserError(f"`{name}` has no chat template. Choose the model's instruction-tuned version.")
        answer = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]}
        try:
            asked = processor.apply_chat_template(user_turn(None, _QUESTION), add_generation_prompt=True)
            answered = processor.apply_chat_template([*user_turn(None, _QUESTION), answer])
        except Exception as error:  # a template is code, and one for text alone fails in any way
            raise UserError(
                f"The chat template of `{name}` cannot take a picture ({first_line(error)}). Choose the model's "
                "instruction-tuned version."
            ) from None
        self.before_answer, _, after_answer = answered.removeprefix(asked).partition(_ANSWER)
        after_picture = asked.partition(processor.image_token)[2]
        before_question, found, self.cue = after_picture.partition(_QUESTION)
        self.controls = _control_tokens(processor, before_question + self.cue + after_answer)
        self._spellings = re.compile("(?=" + "|".join(map(re.escape, self.controls.values())) + ")")
        ending = self._ids(after_answer)[:1]
        if not found or self.before_answer.strip() or not ending or ending[0] not in self.controls:
            raise UserError(
                f"The chat template of `{name}` cannot be used: it must put the picture before the text, start the "
                "answer right after its cue, and end it with a token. Choose a version that does not think first."
            )
        self.lead, self.end_token_id = processor.image_token + before_question, ending[0]

    def preprocess_image(self, image: Any, **options: Any) -> EncodedImage:
        """The processor's tensors for an image, and as `opening` the prompt's tokens up to the image's last."""
        inputs = self.processor.apply_chat_template(
            user_turn(image, _QUESTION),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
        opening = inputs["input_ids"][0, : -len(self.after_picture(_QUESTION))]
        return {name: tensor for name, tensor in inputs.items() if name.startswith(("pixel_", "image_"))} | {
            "opening": opening
        }

    def encode_description(self, description: str) -> EncodedImage:
        """Put a description's words where an image's tokens would go, with nothing for the vision encoder to read."""
        before, after = self._around_picture
        return {"opening": torch.tensor([*before, *self.encode(description), *after]), "states": torch.empty(0)}

    @cached_property
    def frame_length(self) -> int:
        """The positions that an image and the template take. Qwen-VL's images take few, whatever their size."""
        return len(self.preprocess_image(Image.new("RGB", _BLANK_SIZE))["opening"]) + len(self.after_picture(""))

    @cached_property
    def _around_picture(self) -> tuple[list[int], list[int]]:
        is_tiled = getattr(self.processor.image_processor, "do_image_splitting", False)
        one_tile = {"do_image_splitting": False} if is_tiled else {}
        opening = self.preprocess_image(Image.new("RGB", _BLANK_SIZE), **one_tile)["opening"]
        indices = (opening == opening.mode().values).nonzero()  # the token that is repeated for each patch
        return opening[: indices.min()].tolist(), opening[indices.max() + 1 :].tolist()

    def after_picture(self, text: str) -> list[int]:
        # The placeholder goes through the tokenizer too, so that what follows is cut up as in the whole prompt.
        return self.encode(text, self.lead, self.cue)[1:]

    def encode(self, text: str, before: str = "", after: str = "") -> list[int]:
        """Tokenise `before + text + after`. Where `text` spells a control token, that is cut in two."""
        whole = before + text + after
        cuts = [len(before) + match.start() + 1 for match in self._spellings.finditer(text)]
        return [token for start, end in pairwise([0, *cuts, len(whole)]) for token in self._ids(whole[start:end])]

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _control_tokens(processor: Any, turn_marks: str) -> dict[int, str]:
    """The special tokens, and the unmarked ones that lay out turns and images. Others, such as <think>, are text."""
    named = [value for key, value in vars(processor).items() if isinstance(value, str) and key != "chat_template"]
    layout = " ".join([turn_marks, *named])
    return {
        token_id: token.content
        for token_id, token in processor.tokenizer.added_tokens_decoder.items()
        if token.special
        or _TILE_MARK.fullmatch(token.content)
        or (re.fullmatch(r"<.+>", token.content) and token.content in layout)
    }


def user_turn(image: Any, text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]
