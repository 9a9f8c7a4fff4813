"""Turn rows into a ViSP policy's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visp_trl.data.controls import asked_labels
from visp_trl.data.messages import is_chat
from visp_trl.data.rows import images_of
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.pretrained import config_from_dict, load_config, load_tokenizer, local_folder, saved_config
from visp_trl.policies.interface import EncodedImage, ImageView
from visp_trl.policies.lengths import positions_of
from visp_trl.policies.processor import PolicyProcessor, Rows, read_settings
from visp_trl.policies.visp.encoders import encoder_tokenizer, reads_prompt
from visp_trl.policies.visp.model import VispModel
from visp_trl.policies.visp.text_models import end_token_id
from visp_trl.policies.visp.vilt import TEXT_POSITIONS
from visp_trl.storage import digest, file_digest

_ENCODER_TOKENIZER = "encoder_tokenizer"


@dataclass
class VispProcessor(PolicyProcessor):
    """The processor of a `VispModel`. Get one from `for_model` or `from_pretrained`, and call it on a list of rows.

    Args:
        pixels: How images are resized and normalised; None without an image encoder.
        encoder_tokenizer: The image encoder's own tokenizer, if it reads the prompt.
        encoder_max_length: The most tokens of the prompt that it reads.
    """

    pixels: PixelSpec | None = None
    encoder_tokenizer: Any = None
    encoder_max_length: int = TEXT_POSITIONS

    @classmethod
    def for_model(cls, model: VispModel, **fields: Any) -> Self:
        """Build the processor of a new `VispModel.from_parts`. `fields` are those of `PolicyProcessor`."""
        config, origin = model.config, model.origin
        if config.fusion != "none":
            encoder = load_config(origin["image_encoder"])
            fields["pixels"] = PixelSpec.for_model(origin["image_encoder"], encoder)
            if reads_prompt(config.encoder_kind, config.fusion, config.freeze_image_encoder):
                fields["encoder_tokenizer"] = encoder_tokenizer(origin["image_encoder"], origin["vilt_tokenizer"])
                positions = config.encoder_towers[-1]["max_position_embeddings"]
                fields["encoder_max_length"] = min(TEXT_POSITIONS, positions)
        fields["positions"] = _comment_positions(config.to_dict())
        vocabulary_size = model.vocabulary_head().out_features
        return cls(load_tokenizer(origin["text_model"]), vocabulary_size, **fields)

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load the processor of the saved policy `name`, which is a folder or a Hub id."""
        folder = local_folder(name)
        shared, saved = read_settings(folder, name)
        if saved["encoder_reads_prompt"]:
            shared["encoder_tokenizer"] = load_tokenizer(str(folder / _ENCODER_TOKENIZER))
        if config := saved_config(folder):
            shared["positions"] = _comment_positions(config)
        pixels = saved["pixels"] and PixelSpec(**saved["pixels"])
        return cls(load_tokenizer(str(folder)), pixels=pixels, encoder_max_length=saved["encoder_max_length"], **shared)

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:
        """Write the tokenizers and the settings into `folder`."""
        self.tokenizer.save_pretrained(folder)
        if self.encoder_tokenizer is not None:
            self.encoder_tokenizer.save_pretrained(Path(folder, _ENCODER_TOKENIZER))
        self.write_settings(
            folder,
            pixels=self.pixels and asdict(self.pixels),
            encoder_reads_prompt=self.encoder_tokenizer is not None,
            encoder_max_length=self.encoder_max_length,
        )

    @property
    def sees_images(self) -> bool:
        return self.pixels is not None

    def preprocess_image(self, row: Mapping[str, Any]) -> EncodedImage:
        return {"pixel_values": self.pixels(row["image"]), **self._for_encoder(row)} if self.pixels else {}

    def view_image(self, row: Mapping[str, Any]) -> ImageView:
        height, width = self.preprocess_image(row)["pixel_values"].shape[-2:]
        return ImageView(width, height)

    def image_key(self, row: Mapping[str, Any]) -> str:
        return digest(file_digest(row["image"]), [ids.tolist() for ids in self._for_encoder(row).values()])

    def image_settings(self) -> object:
        return self.pixels

    def assemble(self, rows: Rows, images: Sequence[EncodedImage]) -> dict[str, Any]:
        inputs = self.encode_prompts(rows)
        if images and "states" in images[0]:
            inputs["image_states"] = pad_sequence([image["states"].float() for image in images], batch_first=True)
        elif self.pixels:
            inputs["pixel_values"] = [image["pixel_values"] for image in images]
        return inputs

    def encode_prompts(self, rows: Rows) -> dict[str, Any]:
        prompts = [self._wording(row) for row in rows]
        inputs = _tokenize(self.tokenizer, prompts, self.max_prompt_length)
        if self.encoder_tokenizer is not None:
            encoded = _tokenize(self.encoder_tokenizer, prompts, self.encoder_max_length)
            inputs |= {f"encoder_{name}": tensor for name, tensor in encoded.items()}
        if self.controls:
            inputs["asked"] = torch.tensor([asked_labels(row, self.controls) for row in rows], dtype=torch.float32)
        return inputs

    def prompt_lengths(self, prompt: Mapping[str, Any]) -> list[int]:
        return prompt["attention_mask"].sum(1).tolist()

    def count_tokens(self, prompt: str) -> int:
        return len(self.tokenizer(_defused(self.tokenizer, prompt), verbose=False)["input_ids"])

    def obstacle(self, row: Mapping[str, Any]) -> str | None:
        roles, pictures = [turn["role"] for turn in row["prompt"]] if is_chat(row) else [], len(images_of(row))
        if self.system_prompt or "system" in roles:
            lacking = "a system prompt, and ViSP reads none"
        elif len(roles) > 1:
            lacking = "earlier turns, and ViSP reads one"
        elif self.sees_images and pictures != 1:
            lacking = f"{pictures or 'no'} images, and ViSP needs exactly one"
        else:
            return None
        return f"it has {lacking}. Train a chat model, with --policy_model"

    def tokenize_completions(self, texts: Sequence[str]) -> list[list[int]]:
        plain = [_defused(self.tokenizer, text) for text in texts]
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer(text_target=plain, **options)["input_ids"]

    def end_token_ids(self) -> list[int]:
        return [end_token_id(self.tokenizer)]

    def _wording(self, row: Mapping[str, Any]) -> str:
        # The paper's prompt has the target first, so the tokenizer's own cut takes the right end.
        return self.prompt(row) if self.prompt_template is None else self.fitted_prompt(row)

    def _for_encoder(self, row: Mapping[str, Any]) -> EncodedImage:
        if self.encoder_tokenizer is None:
            return {}
        return {"ids": _tokenize(self.encoder_tokenizer, [self._wording(row)], self.encoder_max_length)["input_ids"][0]}


def _comment_positions(config: Mapping[str, Any]) -> int:
    return positions_of(config_from_dict(config["text_tower"])) - len(config["decoder_prefix"])


def _tokenize(tokenizer: Any, prompts: list[str], max_length: int) -> dict[str, Tensor]:
    tokenizer.truncation_side = "right"
    plain = [_defused(tokenizer, prompt) for prompt in prompts]
    encoded = tokenizer(
        plain, padding=True, padding_side="right", truncation=True, max_length=max_length, return_attention_mask=True
    )
    return {name: torch.tensor(encoded[name]) for name in ("input_ids", "attention_mask")}


def _defused(tokenizer: Any, text: str) -> str:
    """Break up text that spells a special token. SentencePiece finds `</s>` even when told to split those."""
    for token in (token for token in tokenizer.all_special_tokens if token in text):
        if tokenizer.convert_tokens_to_ids(token) in tokenizer(token, add_special_tokens=False)["input_ids"]:
            text = text.replace(token, f"{token[0]} {token[1:]}")
    return text
