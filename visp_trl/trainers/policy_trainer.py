"""What the SFT and RL trainers share: LoRA, prompts, length checks and validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from tqdm.auto import tqdm

from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.errors import UserError
from visp_trl.evaluation.reward_metrics import validate_on_rewards
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.interface import IGNORED
from visp_trl.policies.lora import add_lora, base_policy, save_policy
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.runtime import autocast
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.trainers.base import BaseConfig, BaseTrainer
from visp_trl.trainers.stopping import GuardedSum


@dataclass
class PolicyConfig(BaseConfig):
    """What the SFT and RL configs share."""

    ce_reduction: str = "mean"

    def __post_init__(self) -> None:
        if self.ce_reduction not in ("mean", "sum"):
            raise UserError(f"ce_reduction must be mean or sum, not {self.ce_reduction!r}.")
        super().__post_init__()


class PolicyTrainer(BaseTrainer):
    """Trains a `Policy`. Rows have their images' paths, the prompt or its parts, and as `text` any reference."""

    caches_images = True

    def __init__(
        self,
        model: Any,
        args: PolicyConfig,
        *,
        processing_class: PolicyProcessor,
        completion_columns: Sequence[str] = ("text", OTHER_TEXTS),
        peft_config: LoraConfig | None = None,
        reward: Any = None,
        ranker: Any = None,
        **options: Any,
    ) -> None:
        model.train()
        if peft_config is not None and not isinstance(model, PeftModel):
            torch.manual_seed(args.seed)
            model = add_lora(model, peft_config)
        super().__init__(model, args, processing_class=processing_class, **options)
        self.policy = base_policy(model)
        self.reward, self.ranker = (
            None if given is None else GuardedSum(WeightedSum.of(given).rewards, self.reward_guard)
            for given in (reward, ranker)
        )
        self.prompts = PromptEncoder(self.policy, processing_class, args.precision, self.caches_images)
        self.data_collator = self.prompts.collator
        rows = list(self.train_dataset or ())
        processing_class.check_rows(rows)
        processing_class.check_completions(rows, completion_columns)
        processing_class.check_completions(list(self.eval_dataset or ()))
        self.prompts.prepare(rows)

    def mean_count(self, masks: Sequence[torch.Tensor]) -> torch.Tensor:
        """Count the masks' tokens in the step's average micro-batch. Dividing by that weighs all tokens alike."""
        local = torch.stack([mask.sum() for mask in masks]).sum().float()
        return self.total(local).clamp(min=1) / (len(masks) * self.args.world_size)

    def validation_metrics(self, dataset: Any) -> dict[str, float]:
        """The references' `loss`, and with a reward the figures of what the model would return for each row."""
        metrics = self._reference_loss([row for row in dataset if row.get("text")])
        if self.reward is None:
            return metrics
        metrics |= validate_on_rewards(
            self.prompts, self.reward, self.ranker, list(dataset), self.state, self.args.seed
        )
        chosen_by = str(self.args.metric_for_best_model).removeprefix("eval_")
        if chosen_by.startswith("reward") and chosen_by not in metrics:
            raise UserError(
                f"No reward scored any validation completion as `{chosen_by}`, so the best checkpoint cannot be chosen "
                "by it. Try the reward with `visp score`, and mend it."
            )
        return metrics

    def _reference_loss(self, rows: Sequence[Row]) -> dict[str, float]:
        size, device = self.args.per_device_eval_batch_size, self.args.device
        self.prompts.prepare(rows)
        loss = tokens = 0.0
        for start in tqdm(range(0, len(rows), size), desc="Validating", delay=5, leave=False):
            batch = self.data_collator(rows[start : start + size])
            prompt = self.prompts(batch["rows"], batch["images"])
            with autocast(device, self.args.precision):
                outputs = self.policy(labels=batch["labels"].to(device), **prompt)
            loss -= outputs.label_logprobs.sum().item()
            tokens += (batch["labels"] != IGNORED).sum().item()
        return {"loss": loss / tokens} if tokens else {}

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            save_policy(self.model, folder)
            self.processing_class.save_pretrained(folder)
