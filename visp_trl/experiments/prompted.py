"""Baselines that are only prompted."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL.Image import Image

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.experiments.writers import Writer
from visp_trl.models.pretrained import load_weights, loading, locate
from visp_trl.runtime import DTYPES
from visp_trl.settings.baselines import BaselineSettings

_INSTRUCTION = "Answer with the comment alone, in one or two sentences."
_LONGEST_SIDE = 2048


class Prompted(Writer):
    model_class: Any = transformers.AutoModelForCausalLM
    processor_class: Any = transformers.AutoTokenizer
    needs_chat_template = True

    def __init__(self, settings: BaselineSettings, name: str) -> None:
        super().__init__(settings)
        with loading(name):
            self.processor = self.processor_class.from_pretrained(locate(name), trust_remote_code=False)
        if self.needs_chat_template and not getattr(self.processor, "chat_template", None):
            raise UserError(f"`{name}` has no chat template. For a base language model, use --kind completion.")
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.model = load_weights(self.model_class, name, dtype=DTYPES[settings.mixed_precision])
        own = self.model.generation_config.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        self._ends = [end for end in dict.fromkeys(ends) if end is not None]

    def end_tokens(self) -> list[int]:
        return self._ends

    def request(self, row: Row) -> str:
        """Any special token that a picture's text spells is dropped, so it cannot end the turn."""
        return f"{self.tokenizer.decode(self.prompt_tokens(row), skip_special_tokens=True)}\n{_INSTRUCTION}"

    def comment(self, answer: str) -> str:
        """Without the reasoning before it or quotes around it. Reasoning that never ends leaves no comment."""
        return answer.rpartition("</think>")[2].partition("<think>")[0].strip().strip('"“”').strip()


class Completion(Prompted):
    needs_chat_template = False

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        return self.padded(self.tokenizer([f"{self.request(row)}\nComment:" for row in rows])["input_ids"], "left")

    def comment(self, answer: str) -> str:
        return super().comment(answer.strip().partition("\n")[0])  # a base model goes on to other things


class Chat(Prompted):
    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        chats = [[{"role": "user", "content": self.request(row)}] for row in rows]
        texts = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )
        return self.padded([self.tokens(text) for text in texts], "left")


class VisionChat(Prompted):
    model_class = transformers.AutoModelForImageTextToText
    processor_class = transformers.AutoProcessor

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            self.processor.image_processor.do_image_splitting = False  # SmolVLM's tiles cost 17 times as much
        self.tokenizer.padding_side = "left"
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self.request(row)}]}]
            for row in rows
        ]
        texts = self.processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [[_reduced(row["image"])] for row in rows]
        return dict(self.processor(text=texts, images=images, padding=True, return_tensors="pt").to(self.model.dtype))


def _reduced(path: str) -> Image:
    """A batch of photos at full size would take gigabytes."""
    picture = load_image(path)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return picture
