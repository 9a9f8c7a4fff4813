"""Preprocess each image by itself, and put its tokens wherever a prompt has its placeholder."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from visp_trl.errors import UserError
from visp_trl.policies.interface import EncodedImage
from visp_trl.policies.vlm.chat import QUESTION, Chat, TemplateRefusal, user_turn

_BLANK_SIZE = (64, 64)


class ImageTokens:
    """Lays out images as a vision-language model's stock processor does.

    An image's `opening` is the start of a prompt that shows it first, up to its last token. It does not depend on the
    conversation, so it is cached with the image's states.
    """

    def __init__(self, chat: Chat) -> None:
        self.chat, self.processor, self.placeholder = chat, chat.processor, chat.processor.image_token
        self.placeholder_id = chat.tokenizer.convert_tokens_to_ids(self.placeholder)
        before, _, after = (asked := chat.render(chat.question)).partition(self.placeholder)
        if QUESTION not in after:
            raise UserError("The model's chat template cannot be used: it must show an image before the text.")
        bos = chat.tokenizer.bos_token
        self._start = [] if bos and asked.startswith(bos) else chat.tokenizer("")["input_ids"]
        self._before, self._after = len(self._start + chat.ids(before)), len(chat.ids(self.placeholder + after)) - 1

    def preprocess(self, image: Any, **options: Any) -> EncodedImage:
        """The stock processor's tensors for an image, and its `opening`."""
        inputs = self.processor.apply_chat_template(
            user_turn(image, QUESTION),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=options,
        )
        tensors = {name: tensor for name, tensor in inputs.items() if name.startswith(("pixel_", "image_"))}
        return tensors | {"opening": inputs["input_ids"][0, : -self._after]}

    def of_description(self, description: str) -> EncodedImage:
        """Put a description's words where an image's tokens would go, with nothing for the vision encoder to read."""
        before, after = self._around_patches
        return {"opening": torch.tensor([*before, *self.chat.text_ids(description), *after]), "states": torch.empty(0)}

    @cached_property
    def blank(self) -> EncodedImage:
        """A small image, by which a prompt's length is judged. Qwen-VL's take few positions, whatever their size."""
        return {"opening": self.preprocess(Image.new("RGB", _BLANK_SIZE))["opening"]}

    def prompt_ids(self, prompt: str, images: Sequence[EncodedImage]) -> list[int]:
        """The tokens of what `Chat.prompt` made, with each image's in place of its placeholder."""
        text, *pieces = prompt.split(self.placeholder)
        if len(pieces) != len(images):
            raise TemplateRefusal(f"it shows {len(pieces)} of {len(images)} images")
        runs = []
        for image, piece in zip(images, pieces, strict=True):
            before, run, after = self._expansion(image["opening"].tolist())
            text += before + self.placeholder + after + piece
            runs.append(run)
        filling = iter(runs)
        filled = (next(filling) if token == self.placeholder_id else [token] for token in self.chat.ids(text))
        return [*self._start, *(token for tokens in filled for token in tokens)]

    def _expansion(self, opening: list[int]) -> tuple[str, list[int], str]:
        """An image's tokens, between the text that Gemma sets around them, which is tokenised with its neighbours."""
        if not hasattr(self.processor, "full_image_sequence"):
            return "", opening[self._before :], ""
        tokenizer = self.chat.tokenizer
        text = self.processor.replace_image_token({"num_crops": [opening.count(self.placeholder_id) - 1]}, 0)
        end = len(opening) - opening[::-1].index(tokenizer.eoi_token_id)
        run = opening[opening.index(self.placeholder_id) : end]
        return text.partition(self.placeholder)[0], run, text.rpartition(tokenizer.eoi_token)[2]

    @cached_property
    def _around_patches(self) -> tuple[list[int], list[int]]:
        is_tiled = getattr(self.processor.image_processor, "do_image_splitting", False)
        one_tile = {"do_image_splitting": False} if is_tiled else {}
        opening = self.preprocess(Image.new("RGB", _BLANK_SIZE), **one_tile)["opening"]
        tokens, lengths = opening.unique_consecutive(return_counts=True)
        indices = (opening == tokens[lengths.argmax()]).nonzero()  # the token that is repeated for each patch
        return opening[: indices.min()].tolist(), opening[indices.max() + 1 :].tolist()
