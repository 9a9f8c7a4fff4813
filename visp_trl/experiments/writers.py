"""What the kinds of baseline share: cutting a prompt, and writing one comment for each post."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from visp_trl.data.rows import Row
from visp_trl.policies.prompts import build_prompt
from visp_trl.settings.baselines import BaselineSettings


class Writer:
    """Subclasses load `model` and `tokenizer`, and turn posts into the inputs of `generate`."""

    batch_size = 16
    model: Any
    tokenizer: Any

    def __init__(self, settings: BaselineSettings) -> None:
        self.settings = settings

    def inputs(self, rows: Sequence[Row]) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def end_tokens(self) -> list[int]:
        return [self.tokenizer.eos_token_id]

    def comment(self, answer: str) -> str:
        return answer.strip()

    def tokens(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def prompt_tokens(self, row: Row) -> list[int]:
        return self.tokens(build_prompt(row, self.settings.prompt_parts))[: self.settings.max_prompt_length]

    def padded(self, sequences: list[list[int]], side: str) -> dict[str, torch.Tensor]:
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        padded = self.tokenizer.pad({"input_ids": sequences}, padding_side=side, return_attention_mask=True)
        return {name: torch.tensor(values) for name, values in padded.items()}

    @torch.no_grad()
    def __call__(self, rows: Sequence[Row]) -> list[str]:
        settings, ends = self.settings, self.end_tokens()
        inputs = {name: tensor.to(self.model.device) for name, tensor in self.inputs(rows).items()}
        samples = settings.decoding == "sample"
        # A checkpoint's own config would add its beams, penalties and top-p.
        self.model.generation_config = GenerationConfig(
            do_sample=samples,
            num_beams=4 if settings.decoding == "beam" else 1,
            max_new_tokens=settings.max_new_tokens,
            eos_token_id=ends,
            pad_token_id=ends[0],
            decoder_start_token_id=self.model.generation_config.decoder_start_token_id,
            **({"temperature": settings.temperature, "top_k": settings.top_k} if samples else {}),
        )
        sequences = self.model.generate(**inputs)
        given = inputs.get("decoder_input_ids" if self.model.config.is_encoder_decoder else "input_ids")
        written = sequences[:, 1 if given is None else given.shape[1] :]
        return [self.comment(text) for text in self.tokenizer.batch_decode(written, skip_special_tokens=True)]
