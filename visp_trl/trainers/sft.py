"""Supervised fine-tuning on the reference comments."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from visp_trl.losses.cross_entropy import cross_entropy
from visp_trl.models.policy import IGNORED
from visp_trl.trainers.policy_trainer import PolicyConfig, PolicyTrainer


@dataclass
class SFTConfig(PolicyConfig):
    """`TrainingArguments`, and `ce_reduction`: `mean` over tokens, or the paper's `sum`."""

    learning_rate: float = 1e-4


class SFTTrainer(PolicyTrainer):
    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        batches = list(islice(epoch_iterator, num_batches))
        tokens = self.mean_count([batch["labels"] != IGNORED for batch in batches])
        return [{"prompt": batch["prompt"], "labels": batch["labels"], "tokens": tokens} for batch in batches], None

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        outputs = model(labels=inputs["labels"], **inputs["prompt"])
        return cross_entropy(outputs.label_logprobs, self.args.ce_reduction, inputs["tokens"])
