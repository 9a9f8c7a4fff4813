"""A vision-language model that scores comments on a picture. Its value head is the scoring head."""

from collections.abc import Hashable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from peft import LoraConfig, PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visp_trl.data.rows import Row
from visp_trl.data.text import as_read_by
from visp_trl.models.pretrained import load_config, local_folder
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.distribution import Targets
from visp_trl.policies.interface import IGNORED
from visp_trl.policies.lora import add_lora, base_policy, merged, save_policy
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.policies.vlm.model import VLMPolicy
from visp_trl.policies.vlm.processor import VLMProcessor
from visp_trl.policies.vlm.weights import is_quantised
from visp_trl.runtime import autocast

_OWN_FIELDS = ("scores_comments", "plain_text", "probe")


def is_vlm_reward_model(config: Any) -> bool:
    return getattr(config, "scores_comments", False)


class VLMRewardModel:
    """Rows have `text`, `image` and the prompt's parts. Those of one post share one reading of it."""

    def __init__(self, model: Any, processor: PolicyProcessor, precision: str, use_cache: bool) -> None:
        self.model, self.processor, self.precision = model, processor, precision
        self.policy: Any = base_policy(model)
        self.prompts = PromptEncoder(self.policy, processor, precision, use_cache)

    @classmethod
    def from_base(cls, name: str, precision: str, *, lora_r: int, plain_text: bool, **processor_fields: Any) -> Self:
        """With a new adapter and head. The tower is frozen and held as a policy's is, so that they share a cache."""
        policy = VLMPolicy.from_base(name, freeze_image_encoder=True, precision=precision)
        processor = VLMProcessor.for_model(policy, needs_target=False, **processor_fields)
        policy.check_lengths(processor.max_prompt_length, processor.max_new_tokens)
        policy.config.update({"scores_comments": True, "plain_text": plain_text})
        policy.set_value_head(True)
        policy.disable_dropout()
        return cls(add_lora(policy, LoraConfig(r=lora_r, lora_alpha=2 * lora_r)), processor, precision, use_cache=True)

    @classmethod
    def from_pretrained(cls, name: str | Path, device: torch.device, precision: str) -> Self:
        folder = local_folder(name)
        policy = VLMPolicy.from_pretrained(folder, precision).to(device).eval()
        policy.config.plain_text = load_config(str(folder)).plain_text  # under an adapter, the config is the base's
        return cls(policy, VLMProcessor.from_pretrained(folder), precision, use_cache=False)

    def cache_images(self) -> None:
        """From now on, each `image` must be a path."""
        self.prompts = PromptEncoder(self.policy, self.processor, self.precision)

    def save_pretrained(self, folder: Path) -> None:
        save_policy(self.model, folder)
        self.processor.save_pretrained(folder)

    def export(self, folder: Path) -> None:
        """An adapter, unless its base is a folder that nobody else has. Training cannot go on afterwards."""
        if isinstance(self.model, PeftModel) and Path(self.policy.origin["policy_model"]).is_absolute():
            self.model = self._dequantised() if is_quantised(self.policy.config) else merged(self.model.float())
        self.save_pretrained(folder)

    def _dequantised(self) -> Any:
        """The merged model in fp32. An adapter cannot be taken off quantised layers, so it is loaded anew."""
        with TemporaryDirectory() as scratch:
            save_policy(self.model, Path(scratch))
            policy = VLMPolicy.from_pretrained(scratch, dequantize=True, device=torch.device("cpu"))
        policy.config.update({name: value for name, value in vars(self.policy.config).items() if name in _OWN_FIELDS})
        return policy

    def posts(self, rows: Sequence[Row]) -> list[list[int]]:
        """The places of each post's rows."""
        places: dict[Hashable, list[int]] = {}
        for place, row in enumerate(rows):
            picture = row["image"] if isinstance(row["image"], str) else id(row["image"])
            places.setdefault((picture, self.processor.prompt(row)), []).append(place)
        return list(places.values())

    def read(self, rows: Sequence[Row], ends: int) -> tuple[Targets, list[int], dict[str, Any]]:
        """Each post's comments, closed by so many end tokens; the rows' places in that order; and the posts' prompt."""
        posts, end = self.posts(rows), self.processor.end_token_ids()[0]
        texts = as_read_by(self.policy.config, [row["text"] for row in rows])
        self.processor.check_completions(
            [{"id": f"with {row['text'][:40]!r}", **row, "text": text} for row, text in zip(rows, texts, strict=True)]
        )
        comments = [torch.tensor(ids + [end] * ends) for ids in self.processor.tokenize_completions(texts)]
        padded = pad_sequence(comments, batch_first=True, padding_value=IGNORED)
        ids = pad_sequence([padded[own] for own in posts], batch_first=True, padding_value=IGNORED)
        order = [place for own in posts for place in own]
        return Targets(ids, ids != IGNORED), order, self.prompts([rows[own[0]] for own in posts])

    def __call__(self, rows: Sequence[Row]) -> Tensor:
        """Shape (rows,): the head on the mean of the states after each of a comment's tokens, its end included."""
        # States are those that predict a token, so the state after the end needs one more.
        targets, order, prompt = self.read(rows, ends=2)
        with autocast(self.policy.device, self.precision):
            (states,) = self.policy.completion_states([targets], **prompt)
        means = [own[1:].float().mean(0) for own in states.split(lengths_of(targets))]
        return self.policy.values(torch.stack(means))[torch.tensor(order).argsort()]


def lengths_of(targets: Targets) -> list[int]:
    """Those of its comments, without the places that only pad a post."""
    return [length for length in targets.mask.sum(2).flatten().tolist() if length]
