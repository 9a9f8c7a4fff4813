"""Train a scorer on comparisons.

The loss is that of TRL's `RewardTrainer`. That one reads both texts of every pair, and no picture; here a post's k
comments are read once for all the pairs among them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from visp_trl.losses.preference import preference_loss
from visp_trl.models.text_reward_model import TextRewardModel
from visp_trl.policies.reward_model import VLMRewardModel
from visp_trl.reward_training.comparisons import Comparison
from visp_trl.trainers.base import BaseConfig, BaseTrainer

Scorer = TextRewardModel | VLMRewardModel


@dataclass
class RewardModelConfig(BaseConfig):
    center_rewards_coefficient: float = 0.01


class RewardModelTrainer(BaseTrainer):
    """Each comparison has the same weight, however many pairs it holds."""

    def __init__(self, scorer: Scorer, args: RewardModelConfig, training: Sequence[Comparison], **options: Any) -> None:
        super().__init__(scorer.model, args, train_dataset=training, data_collator=_collate, **options)
        self.scorer = scorer

    def row_lengths(self) -> Sequence[int] | None:
        if isinstance(self.scorer, VLMRewardModel):  # it pads nothing
            return None
        return [max(map(len, self.scorer.encode(one.rows))) for one in self.train_dataset]

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        comparisons = inputs["comparisons"]
        scores = self.scorer([row for one in comparisons for row in one.rows])
        losses = []
        for one, own in zip(comparisons, scores.split([len(one.rows) for one in comparisons]), strict=True):
            chosen, rejected = own[torch.tensor(one.pairs)].unbind(1)
            losses.append(preference_loss(chosen, rejected, self.args.center_rewards_coefficient))
        return torch.stack(losses).mean()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self.scorer.save_pretrained(folder)


def _collate(comparisons: list[Comparison]) -> dict[str, Any]:
    return {"comparisons": comparisons}
