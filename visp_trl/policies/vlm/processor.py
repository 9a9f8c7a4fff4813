"""Turn rows into a chat model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import AutoProcessor, AutoTokenizer

from visp_trl.data.images import DESCRIPTION, load_image
from visp_trl.data.messages import Message, is_chat, messages_of, text_of
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import images_of
from visp_trl.errors import UserError, first_line
from visp_trl.models.pretrained import adapted_model, config_from_dict, loading, local_folder, locate, saved_config
from visp_trl.policies.interface import EncodedImage, ImageView
from visp_trl.policies.lengths import positions_of
from visp_trl.policies.processor import DEFAULT_IMAGE_TOKENS, PolicyProcessor, Rows, read_settings
from visp_trl.policies.vlm.chat import Chat, TemplateRefusal
from visp_trl.policies.vlm.image_tokens import ImageTokens
from visp_trl.policies.vlm.model import ChatPrompt, VLMPolicy
from visp_trl.policies.vlm.resolution import limit_image_tokens, view_of
from visp_trl.policies.vlm.weights import sees_images
from visp_trl.storage import file_digest

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_TOKENIZER_FILE = "tokenizer_config.json"


@dataclass(kw_only=True)
class VLMProcessor(PolicyProcessor):
    """The processor of a `VLMPolicy`.

    `max_prompt_length` counts a filled template: images, the system prompt and the chat template come on top. A row's
    own prompt may take all the model's positions, unless the user set that limit.
    """

    family: ClassVar[str] = "vlm"
    reads_descriptions: ClassVar[bool] = True

    chat: Chat
    ends: list[int]
    image_tokens: ImageTokens = field(init=False)
    """Only a model that sees images has it."""

    def __post_init__(self) -> None:
        if self.sees_images:
            self.image_tokens = ImageTokens(self.chat)

    @classmethod
    def for_model(
        cls,
        model: VLMPolicy,
        max_image_tokens: int = DEFAULT_IMAGE_TOKENS,
        keep_resolution: bool = False,
        **fields: Any,
    ) -> Self:
        """The processor of a policy that `VLMPolicy.from_base` has just loaded."""
        name = model.origin["policy_model"]
        chat = Chat(_stock_processor(name, sees_images(model.config)), name)
        eos = model.generation_config.eos_token_id
        ends = dict.fromkeys([chat.end_token_id, *([eos] if isinstance(eos, int) else eos or [])])
        fields |= {"chat": chat, "ends": list(ends), "positions": positions_of(model.config)}
        processor = cls(chat.tokenizer, model.lm_head.out_features, **fields)
        if not keep_resolution:
            processor.set_resolution(model, max_image_tokens)
        return processor

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        folder = local_folder(name)
        shared, saved = read_settings(folder, name)
        # A bundled adapter names its base's tokenizer, which is nearly as large as itself.
        chat = Chat(_load_processor(saved.get("tokenizer_of", str(folder)), saved.get("sees_images", True)), folder)
        if config := saved_config(folder):
            shared["positions"] = positions_of(config_from_dict(config))
        return cls(chat.tokenizer, chat=chat, ends=saved["end_token_ids"], **shared)

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:
        self.chat.processor.save_pretrained(folder)
        self.write_settings(folder, family=self.family, end_token_ids=self.ends, sees_images=self.sees_images)

    def set_resolution(self, model: Any, max_image_tokens: int) -> None:
        """Give an image at most so many tokens, in settings that are saved with the stock processor and model."""
        if self.sees_images:
            limit_image_tokens(self.chat.processor, model.config, max_image_tokens)
            self.image_tokens = ImageTokens(self.chat)
        elif max_image_tokens != DEFAULT_IMAGE_TOKENS:
            raise UserError("This model reads text alone. Drop --max_image_tokens.")
        self.max_image_tokens = max_image_tokens

    @property
    def sees_images(self) -> bool:
        return self.chat.sees_images

    @property
    def drops_thoughts(self) -> bool:
        return bool(getattr(self.tokenizer, "response_template", None)) and self.task.rewards_get_messages

    def preprocess_image(self, row: Mapping[str, Any]) -> EncodedImage:
        image = load_image(row["image"])
        if DESCRIPTION in image.info:
            return self.image_tokens.of_description(image.info[DESCRIPTION])
        try:
            return self.image_tokens.preprocess(image)
        except ValueError as error:
            raise UserError(f"The model cannot read the image {row['image']}: {first_line(error)}") from None

    def view_image(self, row: Mapping[str, Any]) -> ImageView:
        return view_of(self.chat.processor, load_image(row["image"]), self.preprocess_image(row))

    def image_key(self, row: Mapping[str, Any]) -> str:
        return file_digest(row["image"])

    def image_settings(self) -> object:
        images = self.chat.processor.image_processor.to_dict() if self.sees_images else None
        return images, self.chat.processor.chat_template, self.chat.controls

    def assemble(self, rows: Rows, images: Sequence[EncodedImage]) -> dict[str, Any]:
        left, chats = iter(images), []
        for row in rows:
            shown = list(islice(left, len(images_of(row))))
            chats.append(ChatPrompt(torch.tensor(self._ids(self.messages(row), shown)), shown))
        return {"chats": chats}

    def prompt_lengths(self, prompt: Mapping[str, Any]) -> list[int]:
        return [len(chat.ids) for chat in prompt["chats"]]

    def count_tokens(self, prompt: str) -> int:
        return len(self.chat.text_ids(prompt))

    def obstacle(self, row: Mapping[str, Any]) -> str | None:
        template = self.template_of(row)
        context = [part for part in self.extractors if template is None or part in template_fields(template)]
        is_only_described = row.get("caption") and not (images_of(row) or self.has_own_prompt(row))
        if is_only_described and "caption" not in context and set(self.prompt_columns) <= {"target"}:
            return (
                "it has a caption and no image, and the prompt shows no caption. Give it an `image`, or put "
                "`caption` in --prompt_parts or {caption} in --prompt_template"
            )
        if self.sees_images or context or not images_of(row):
            return None
        return (
            "it has an image, and the model reads text alone. Choose a vision-language model, or put {caption}, "
            "{ocr} or {objects} in --prompt_template"
        )

    def excess(self, row: Mapping[str, Any], text: str) -> str | None:
        is_own = self.has_own_prompt(row)
        if not (is_own or is_chat(row) or self.system_prompt or len(images_of(row)) > 1):
            return super().excess(row, text)
        messages = messages_of(row, text, self.system_prompt)
        limited = text_of(messages) if is_own else text
        if (self.limits_own_prompts or not is_own) and (reason := super().excess(row, limited)):
            return reason
        try:
            tokens = self._length(messages)
        except TemplateRefusal as error:
            return f"the model's chat template refuses it ({error}). Change its turns, or choose another model"
        if tokens + self.max_new_tokens <= self.positions:
            return None
        return (
            f"its {tokens} tokens and an answer of {self.max_new_tokens} do not fit in the model's {self.positions} "
            "positions. Shorten it, or lower --max_new_tokens or --max_image_tokens"
        )

    def completion_room(self, row: Mapping[str, Any] | None = None) -> int:
        if row and (self.has_own_prompt(row) or all(row.get(part) is not None for part in self.extractors)):
            return self.positions - self._length(self.messages(row))
        frame = messages_of(row or {"image": "any"}, "", self.system_prompt)
        return self.positions - self._length(frame) - self.max_prompt_length

    def _length(self, messages: Sequence[Message]) -> int:
        """A prompt's tokens, with a blank image for each of its own."""
        images = [part for turn in messages for part in turn["content"] if part["type"] == "image"]
        return len(self._ids(messages, [self.image_tokens.blank for _ in images] if self.sees_images else []))

    def _ids(self, messages: Sequence[Message], images: Sequence[EncodedImage]) -> list[int]:
        prompt = self.chat.prompt(messages)
        return self.image_tokens.prompt_ids(prompt, images) if self.sees_images else self.chat.ids(prompt)

    def tokenize_completions(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.chat.answer_ids(text) for text in texts]

    def decode(self, ids: Sequence[Sequence[int]]) -> list[str]:
        if not self.drops_thoughts:
            return super().decode(ids)
        return [self.chat.content_of(tokens).strip() for tokens in ids]

    def end_token_ids(self) -> list[int]:
        return self.ends

    def control_token_ids(self) -> set[int]:
        return self.chat.controls.keys() - self.chat.answer_marks


def _stock_processor(name: str, for_images: bool) -> Any:
    """Load a model's processor. An adapter may have none, or a tokenizer alone, and its base has the rest."""
    base, files = adapted_model(name), _PROCESSOR_FILES if for_images else [_TOKENIZER_FILE]
    if base is None or any((local_folder(name) / file).exists() for file in files):
        return _load_processor(name, for_images)
    processor = _stock_processor(base, for_images)
    if (local_folder(name) / _TOKENIZER_FILE).exists():
        processor.tokenizer = _load_processor(name, for_images=False)
    return processor


def _load_processor(name: str, for_images: bool) -> Any:
    """The stock processor, or the tokenizer that does its work for a text-only model."""
    loader: Any = AutoProcessor if for_images else AutoTokenizer
    with loading(name):
        try:
            return loader.from_pretrained(locate(name, weights=False), trust_remote_code=False)
        except ImportError as error:
            raise UserError(
                f'The processor of `{name}` needs more packages. In the visp-trl checkout: pip install ".[vision]". '
                f"({first_line(error)})"
            ) from None
