"""Batches for the policy, with a frozen encoder's outputs read from disk."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visp_trl.data.rows import Row
from visp_trl.models.feature_cache import FeatureCache
from visp_trl.models.policy import VispModel
from visp_trl.models.processor import VispProcessor
from visp_trl.storage import digest, file_digest


def to_device(inputs: dict[str, Any], device: Any) -> dict[str, Any]:
    return {
        name: [one.to(device) for one in value] if isinstance(value, list) else value.to(device)
        for name, value in inputs.items()
    }


class PromptCollator:
    def __init__(self, policy: VispModel, processor: VispProcessor, precision: str, use_cache: bool = True) -> None:
        self.policy, self.processor = policy, processor
        self.cache: FeatureCache[Row] | None = None
        if use_cache and policy.image_encoder is not None and policy.config.freeze_image_encoder:
            settings = (processor.pixels, policy.config.fusion, policy.config.encoder_kind)
            self.cache = FeatureCache(policy.image_encoder, self._encode, self._key, precision, settings)

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        if self.cache is None:
            return self.processor(rows)
        return self.processor.encode_prompts(rows) | {"image_states": pad_sequence(self.cache(rows), batch_first=True)}

    def prepare(self, rows: Sequence[Row]) -> None:
        if self.cache is not None:
            self.cache.fill(rows)

    def _key(self, row: Row) -> str:
        reads_prompt = self.processor.encoder_tokenizer is not None
        prompt = self.processor.encode_prompts([row])["encoder_input_ids"].tolist() if reads_prompt else None
        return digest(file_digest(row["image"]), prompt)

    def _encode(self, rows: Sequence[Row]) -> list[Tensor]:
        assert self.policy.image_encoder is not None
        inputs = to_device(self.processor(rows), self.policy.device)
        mask = inputs.get("encoder_attention_mask")
        states = self.policy.image_encoder(inputs["pixel_values"], inputs.get("encoder_input_ids"), mask)
        lengths = [0] * len(rows) if mask is None else mask.sum(1).tolist()
        return [row[: 1 + length] for row, length in zip(states, lengths, strict=True)]
