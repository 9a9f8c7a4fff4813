"""Turn rows into a vision-language policy's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import AutoProcessor, AutoTokenizer

from visp_trl.data.images import DESCRIPTION, load_image
from visp_trl.errors import UserError, first_line
from visp_trl.models.pretrained import adapted_model, config_from_dict, loading, local_folder, locate, saved_config
from visp_trl.policies.interface import EncodedImage
from visp_trl.policies.lengths import positions_of
from visp_trl.policies.processor import DEFAULT_IMAGE_TOKENS, PolicyProcessor, Rows, read_settings
from visp_trl.policies.vlm.chat import Chat, ChatPrompt
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.resolution import limit_image_tokens
from visp_trl.storage import file_digest

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


@dataclass(kw_only=True)
class VLMProcessor(PolicyProcessor):
    """The processor of a `VLMPolicy`. `max_prompt_length` counts the text: image and chat template come on top."""

    family: ClassVar[str] = "vlm"
    reads_descriptions: ClassVar[bool] = True

    chat: Chat
    ends: list[int]

    @classmethod
    def for_model(cls, model: VLMPolicy, max_image_tokens: int = DEFAULT_IMAGE_TOKENS, **fields: Any) -> Self:
        """The processor of a policy that `VLMPolicy.from_base` has just loaded."""
        name = model.origin["policy_model"]
        chat = Chat(_stock_processor(name), name)
        limit_image_tokens(chat.processor, max_image_tokens)
        fields |= {"positions": positions_of(model.config), "max_image_tokens": max_image_tokens}
        eos = model.generation_config.eos_token_id
        ends = dict.fromkeys([chat.end_token_id, *([eos] if isinstance(eos, int) else eos or [])])
        return cls(chat.tokenizer, model.lm_head.out_features, chat=chat, ends=list(ends), **fields)

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        folder = local_folder(name)
        shared, saved = read_settings(folder, name)
        chat = Chat(_load_processor(str(folder)), folder)
        if config := saved_config(folder):
            shared["positions"] = positions_of(config_from_dict(config))
        return cls(chat.tokenizer, chat=chat, ends=saved["end_token_ids"], **shared)

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:
        self.chat.processor.save_pretrained(folder)
        self.write_settings(folder, family=self.family, end_token_ids=self.ends)

    def preprocess_image(self, row: Mapping[str, Any]) -> EncodedImage:
        image = load_image(row["image"])
        if DESCRIPTION in image.info:
            return self.chat.encode_description(image.info[DESCRIPTION])
        try:
            return self.chat.preprocess_image(image)
        except ValueError as error:
            raise UserError(f"The model cannot read the picture {row['image']}: {first_line(error)}") from None

    def image_key(self, row: Mapping[str, Any]) -> str:
        return file_digest(row["image"])

    def image_settings(self) -> object:
        return self.chat.processor.image_processor.to_dict(), self.chat.processor.chat_template, self.chat.controls

    def assemble(self, rows: Rows, images: Sequence[EncodedImage]) -> dict[str, Any]:
        texts = [torch.tensor(self.chat.after_picture(self.fitted_prompt(row))) for row in rows]
        pairs = zip(images, texts, strict=True)
        return {"chats": [ChatPrompt(torch.cat([image["opening"], text]), image) for image, text in pairs]}

    def count_tokens(self, prompt: str) -> int:
        return len(self.chat.encode(prompt))

    def completion_room(self, row: Mapping[str, Any] | None = None) -> int:
        is_known = row is not None and all(row.get(part) is not None for part in self.extractors)
        wording = self.count_tokens(self.fitted_prompt(row)) if row and is_known else self.max_prompt_length
        return self.positions - self.chat.frame_length - wording

    def tokenize_completions(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.chat.encode(text, self.chat.before_answer) for text in texts]

    def end_token_ids(self) -> list[int]:
        return self.ends

    def control_token_ids(self) -> set[int]:
        return set(self.chat.controls)


def _stock_processor(name: str) -> Any:
    """Load a model's processor. An adapter may have none, or a tokenizer alone, and its base has the rest."""
    base = adapted_model(name)
    if base is None or any((local_folder(name) / file).exists() for file in _PROCESSOR_FILES):
        return _load_processor(name)
    processor, folder = _stock_processor(base), local_folder(name)
    if (folder / "tokenizer_config.json").exists():
        with loading(name):
            processor.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return processor


def _load_processor(name: str) -> Any:
    with loading(name):
        try:
            return AutoProcessor.from_pretrained(locate(name, weights=False), trust_remote_code=False)
        except ImportError as error:
            raise UserError(
                f'The processor of `{name}` needs more packages. In the visp-trl checkout: pip install ".[vision]". '
                f"({first_line(error)})"
            ) from None
