"""A vision-language reward model: a policy whose value head scores whole completions."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visp_trl.data.messages import messages_of
from visp_trl.data.rows import Row, images_of
from visp_trl.data.text import as_read_by
from visp_trl.models.pretrained import load_config, local_folder
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.distribution import Targets
from visp_trl.policies.interface import IGNORED
from visp_trl.policies.lora import add_lora, base_policy, merged, save_policy, top_layers
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.policies.vlm.weights import is_quantised
from visp_trl.runtime import autocast

_REWARD_FIELDS = ("scores_comments", "plain_text", "probe")


def is_vlm_reward_model(config: Any) -> bool:
    return getattr(config, "scores_comments", False)


class VLMRewardModel:
    """Scores rows that have `text`, their images and the prompt's parts. Rows with one prompt share one reading."""

    def __init__(self, model: Any, processor: PolicyProcessor, precision: str, use_cache: bool) -> None:
        self.model, self.processor, self.precision = model, processor, precision
        self.policy: Any = base_policy(model)
        self.prompts = PromptEncoder(self.policy, processor, precision, use_cache)

    @classmethod
    def from_base(
        cls,
        name: str,
        precision: str,
        *,
        lora_r: int,
        plain_text: bool,
        lora_top_layers: int | None = None,
        **processor_fields: Any,
    ) -> Self:
        """Start with a new adapter and head. The vision encoder is frozen as a policy's is, so they share a cache."""
        policy = VLMPolicy.from_base(name, freeze_image_encoder=True, precision=precision)
        processor = VLMProcessor.for_model(policy, needs_target=False, **processor_fields)
        policy.check_lengths(processor.max_prompt_length, processor.max_new_tokens)
        policy.config.update({"scores_comments": True, "plain_text": plain_text})
        policy.set_value_head(True)
        policy.disable_dropout()
        lora = LoraConfig(r=lora_r, lora_alpha=2 * lora_r, layers_to_transform=top_layers(lora_top_layers))
        return cls(add_lora(policy, lora), processor, precision, use_cache=True)

    @classmethod
    def from_pretrained(cls, name: str | Path, device: torch.device, precision: str) -> Self:
        folder = local_folder(name)
        policy = VLMPolicy.from_pretrained(folder, precision).to(device).eval()
        policy.config.plain_text = load_config(str(folder)).plain_text  # under an adapter, the config is the base's
        return cls(policy, VLMProcessor.from_pretrained(folder), precision, use_cache=False)

    def cache_images(self) -> None:
        """Keep the images' states on disk. From now on, each `image` must be a path."""
        self.prompts = PromptEncoder(self.policy, self.processor, self.precision)

    def save_pretrained(self, folder: Path) -> None:
        save_policy(self.model, folder)
        self.processor.save_pretrained(folder)

    def export(self, folder: Path) -> None:
        """Save the final model: as an adapter, unless its base is a local folder. Training cannot go on afterwards."""
        if isinstance(self.model, PeftModel) and Path(self.policy.origin["policy_model"]).is_absolute():
            self.model = self._dequantised() if is_quantised(self.policy.config) else merged(self.model.float())
        self.save_pretrained(folder)

    def _dequantised(self) -> Any:
        """The merged model in fp32. An adapter cannot be taken off quantised layers, so it is loaded anew."""
        with TemporaryDirectory() as scratch:
            save_policy(self.model, Path(scratch))
            policy = VLMPolicy.from_pretrained(scratch, dequantize=True, device=torch.device("cpu"))
        fields = {name: value for name, value in vars(self.policy.config).items() if name in _REWARD_FIELDS}
        policy.config.update(fields)
        return policy

    def group_by_prompt(self, rows: Sequence[Row]) -> list[list[int]]:
        """The rows' indices, grouped by image and prompt."""
        indices: dict[Hashable, list[int]] = {}
        for index, row in enumerate(rows):
            images = [image if isinstance(image, str) else id(image) for image in images_of(row)]
            indices.setdefault((*images, repr(messages_of(row, self.processor.prompt(row)))), []).append(index)
        return list(indices.values())

    def read(self, rows: Sequence[Row], ends: int) -> tuple[Targets, list[int], dict[str, Any]]:
        """Batch the rows: their completions with `ends` end tokens, their indices in that order, and the prompt."""
        groups, end = self.group_by_prompt(rows), self.processor.end_token_ids()[0]
        texts = as_read_by(self.policy.config, [row["text"] for row in rows])
        self.processor.check_completions(
            [{"id": f"with {row['text'][:40]!r}", **row, "text": text} for row, text in zip(rows, texts, strict=True)]
        )
        completions = [torch.tensor(ids + [end] * ends) for ids in self.processor.tokenize_completions(texts)]
        padded = pad_sequence(completions, batch_first=True, padding_value=IGNORED)
        ids = pad_sequence([padded[group] for group in groups], batch_first=True, padding_value=IGNORED)
        order = [index for group in groups for index in group]
        return Targets(ids, ids != IGNORED), order, self.prompts([rows[group[0]] for group in groups])

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """The (rows,) scores: the head on the mean state after each of a completion's tokens, its end included."""
        # States are those that predict a token, so the state after the end needs one more.
        targets, order, prompt = self.read(rows, ends=2)
        with autocast(self.policy.device, self.precision):
            (states,) = self.policy.completion_states([targets], **prompt)
        means = [completion_states[1:].float().mean(0) for completion_states in states.split(lengths_of(targets))]
        return self.policy.values(torch.stack(means))[torch.tensor(order).argsort()]


def lengths_of(targets: Targets) -> list[int]:
    """The lengths of the real completions, without those that only pad a prompt's group."""
    return [length for length in targets.mask.sum(2).flatten().tolist() if length]
