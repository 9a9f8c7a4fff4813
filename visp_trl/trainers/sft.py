"""Supervised fine-tuning on the reference completions."""

from dataclasses import dataclass
from typing import Any

import torch

from visp_trl.data.rows import OTHER_TEXTS
from visp_trl.losses.cross_entropy import cross_entropy
from visp_trl.policies.interface import IGNORED
from visp_trl.trainers.policy_trainer import PolicyConfig, PolicyTrainer


@dataclass
class SFTConfig(PolicyConfig):
    """The config of `SFTTrainer`: `TrainingArguments`, and these.

    Args:
        learning_rate: AdamW's peak rate.
        ce_reduction: The cross-entropy is the `mean` over tokens, or the paper's `sum`.
        early_stopping_patience: Stop once so many validations in a row have not bettered `metric_for_best_model`.
    """

    learning_rate: float = 1e-4


class SFTTrainer(PolicyTrainer):
    """Fine-tunes a policy on reference completions.

    Rows have `image` (a path), the prompt's parts and `text`. A row's `other_texts` are learnt with its `text`, on one
    reading of the prompt.

    Args:
        model: The policy.
        args: An `SFTConfig`.
        **options: `processing_class`, which is the policy's processor; `peft_config`, to train LoRA adapters;
            `reward`, with which a validation scores completions, and a `ranker` to pick among k of them; and
            `Trainer`'s own, such as `train_dataset`, `eval_dataset` and `callbacks`.
    """

    def step_inputs(self, batches: list[Any]) -> list[Any]:
        labels = [self._labels(batch) for batch in batches]
        tokens = self.mean_count([ids != IGNORED for ids in labels])
        return [
            {"prompt": self.prompts(batch["rows"], batch["images"]), "labels": ids, "tokens": tokens}
            for batch, ids in zip(batches, labels, strict=True)
        ]

    def _labels(self, batch: dict[str, Any]) -> torch.Tensor:
        texts = [[row.get("text"), *(row.get(OTHER_TEXTS) or ())] for row in batch["rows"]]
        if (most := max(map(len, texts))) == 1:
            return batch["labels"]
        padded = [text for references in texts for text in references + [None] * (most - len(references))]
        return self.processing_class.completion_labels(padded).unflatten(0, (-1, most)).to(batch["labels"].device)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        outputs = model(labels=inputs["labels"], **inputs["prompt"])
        return cross_entropy(outputs.label_logprobs, self.args.ce_reduction, inputs["tokens"])
