"""Turn posts into the policy's inputs, and its tokens back into text."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import PushToHubMixin

from visp_trl.data.prompts import asked_labels, build_prompt
from visp_trl.errors import UserError
from visp_trl.models.distribution import SamplingRules
from visp_trl.models.encoders import encoder_tokenizer, reads_prompt
from visp_trl.models.pixels import PixelSpec
from visp_trl.models.policy import IGNORED, VispModel
from visp_trl.models.pretrained import load_config, load_tokenizer, loading, local_folder
from visp_trl.models.vilt import TEXT_POSITIONS
from visp_trl.settings.schema import CONTROLS, DEFAULT_EXTRACTORS, InferenceSettings
from visp_trl.storage import FORMAT_VERSION, check_format, read_json, write_json

_FILE = "visp_processor.json"
_ENCODER_TOKENIZER = "encoder_tokenizer"
_PLAIN_FIELDS = ("extractors", "max_prompt_length", "max_new_tokens", "vocabulary_size", "encoder_max_length")


@dataclass(frozen=True)
class Decoding:
    """How comments are written at inference."""

    method: str = "sample"
    k: int = 5
    temperature: float = 1.0
    top_k: int = 0
    length: str = "any"
    strength: str = "any"

    @classmethod
    def of(cls, settings: InferenceSettings) -> Self:
        return cls(settings.decoding, **settings.model_dump(include=set(InferenceSettings.model_fields) - {"decoding"}))

    def check_controls(self, taught: Sequence[str]) -> None:
        for control in CONTROLS:
            if getattr(self, control) != "any" and control not in taught:
                raise UserError(f"--{control} needs a model that was trained with --controls {control}.")


@dataclass
class VispProcessor(PushToHubMixin):
    tokenizer: Any
    vocabulary_size: int
    pixels: PixelSpec | None = None
    encoder_tokenizer: Any = None
    encoder_max_length: int = TEXT_POSITIONS
    extractors: dict[str, str] = field(default_factory=lambda: {"ocr": DEFAULT_EXTRACTORS["ocr"]})
    """The prompt's parts beside the target, each with the tool that reads it from a new image."""
    max_prompt_length: int = 256
    max_new_tokens: int = 64
    decoding: Decoding = field(default_factory=Decoding)
    controls: list[str] = field(default_factory=list)
    """What a prompt may ask of this model."""

    @classmethod
    def for_model(cls, model: VispModel, **fields: Any) -> Self:
        """The processor of a policy that `VispModel.from_parts` has just built."""
        config, origin = model.config, model.origin
        if config.fusion != "none":
            encoder = load_config(origin["image_encoder"])
            fields["pixels"] = PixelSpec.for_model(origin["image_encoder"], encoder)
            if reads_prompt(config.encoder_kind, config.fusion, config.freeze_image_encoder):
                fields["encoder_tokenizer"] = encoder_tokenizer(origin["image_encoder"], origin["vilt_tokenizer"])
                positions = config.encoder_towers[-1]["max_position_embeddings"]
                fields["encoder_max_length"] = min(TEXT_POSITIONS, positions)
        vocabulary_size = model.text_model.get_output_embeddings().out_features
        return cls(load_tokenizer(origin["text_model"]), vocabulary_size, **fields)

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        folder = local_folder(name)
        if not (folder / _FILE).exists():
            raise UserError(f"{name} does not hold a saved policy. In a run's folder, that is `model`, `sft` or `ppo`.")
        with loading(name):
            saved = read_json(folder / _FILE)
        check_format(saved["format_version"], name)
        return cls(
            load_tokenizer(str(folder)),
            pixels=saved["pixels"] and PixelSpec(**saved["pixels"]),
            encoder_tokenizer=load_tokenizer(str(folder / _ENCODER_TOKENIZER))
            if saved["encoder_reads_prompt"]
            else None,
            decoding=Decoding(**saved["decoding"]),
            controls=saved.get("controls", []),
            **{key: saved[key] for key in _PLAIN_FIELDS},
        )

    def save_pretrained(self, folder: str | Path, **_: Any) -> None:
        self.tokenizer.save_pretrained(folder)
        if self.encoder_tokenizer is not None:
            self.encoder_tokenizer.save_pretrained(Path(folder, _ENCODER_TOKENIZER))
        saved = {
            "format_version": FORMAT_VERSION,
            "pixels": self.pixels and asdict(self.pixels),
            "encoder_reads_prompt": self.encoder_tokenizer is not None,
            "decoding": asdict(self.decoding),
            "controls": self.controls,
        }
        write_json(Path(folder, _FILE), saved | {key: getattr(self, key) for key in _PLAIN_FIELDS})

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """The model's prompt inputs for rows with `image`, `target` and the prompt's other parts."""
        return self.encode_prompts(rows) | self.encode_images(rows)

    def prompt(self, row: Mapping[str, Any]) -> str:
        return build_prompt(row, self.extractors, self.controls)

    def encode_prompts(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        prompts = [self.prompt(row) for row in rows]
        inputs = _tokenize(self.tokenizer, prompts, self.max_prompt_length)
        if self.encoder_tokenizer is not None:
            encoded = _tokenize(self.encoder_tokenizer, prompts, self.encoder_max_length)
            inputs |= {f"encoder_{name}": tensor for name, tensor in encoded.items()}
        if self.controls:
            inputs["asked"] = torch.tensor([asked_labels(row, self.controls) for row in rows], dtype=torch.float32)
        return inputs

    def encode_images(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {"pixel_values": [self.pixels(row["image"]) for row in rows]} if self.pixels else {}

    def encode_comments(self, texts: Sequence[str]) -> Tensor:
        """Labels: each text and the end token, cut at `max_new_tokens` and padded with -100."""
        encoded = self.tokenizer(text_target=list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        rows = [torch.tensor([*ids, self.tokenizer.eos_token_id][: self.max_new_tokens]) for ids in encoded]
        return pad_sequence(rows, batch_first=True, padding_value=IGNORED)

    def decode(self, ids: Sequence[Sequence[int]]) -> list[str]:
        texts = self.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [text.strip() for text in texts]

    def check_targets(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Refuse a target that the prompt's length limit would cut."""
        if not len(rows):
            return
        encoded = self.tokenizer([build_prompt(row, (), self.controls) for row in rows], verbose=False)["input_ids"]
        if long := [
            str(row.get("id", 1)) for row, ids in zip(rows, encoded, strict=True) if len(ids) > self.max_prompt_length
        ]:
            raise UserError(
                f"The target of post {', '.join(long)} does not fit in a prompt of {self.max_prompt_length} tokens. "
                "Shorten it, or train with a larger --max_prompt_length."
            )

    def sampling_rules(self, temperature: float = 1.0, top_k: int = 0, min_new_tokens: int = 0) -> SamplingRules:
        eos = self.tokenizer.eos_token_id
        # These would vanish from the text, so the reward could not see them.
        banned = {*self.tokenizer.all_special_ids, *range(len(self.tokenizer), self.vocabulary_size)} - {eos}
        top_k = min(top_k, self.vocabulary_size)
        return SamplingRules(eos, tuple(sorted(banned)), temperature, top_k, min_new_tokens, self.max_new_tokens)


def _tokenize(tokenizer: Any, prompts: list[str], max_length: int) -> dict[str, Tensor]:
    tokenizer.truncation_side = "right"
    encoded = tokenizer(
        prompts, padding=True, padding_side="right", truncation=True, max_length=max_length, return_attention_mask=True
    )
    return {name: torch.tensor(encoded[name]) for name in ("input_ids", "attention_mask")}
