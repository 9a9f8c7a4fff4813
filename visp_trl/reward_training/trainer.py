"""Train a reward model on comparisons.

The loss is that of TRL's `RewardTrainer`. That one reads both texts of every pair, and no image; here an example's k
completions are read once for all the pairs among them.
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

RewardModel = TextRewardModel | VLMRewardModel


@dataclass
class RewardModelConfig(BaseConfig):
    center_rewards_coefficient: float = 0.01


class RewardModelTrainer(BaseTrainer):
    """Trains by the Bradley-Terry loss. Each comparison has the same weight, however many pairs it holds."""

    def __init__(
        self, reward_model: RewardModel, args: RewardModelConfig, training: Sequence[Comparison], **options: Any
    ) -> None:
        super().__init__(reward_model.model, args, train_dataset=training, data_collator=_collate, **options)
        self.reward_model = reward_model

    def row_lengths(self) -> Sequence[int] | None:
        if isinstance(self.reward_model, VLMRewardModel):  # it pads nothing
            return None
        return [max(map(len, self.reward_model.encode(comparison.rows))) for comparison in self.train_dataset]

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **_: Any) -> torch.Tensor:
        comparisons = inputs["comparisons"]
        scores = self.reward_model([row for comparison in comparisons for row in comparison.rows])
        losses = []
        for comparison, its_scores in zip(
            comparisons, scores.split([len(comparison.rows) for comparison in comparisons]), strict=True
        ):
            chosen, rejected = its_scores[torch.tensor(comparison.pairs)].unbind(1)
            losses.append(preference_loss(chosen, rejected, self.args.center_rewards_coefficient))
        return torch.stack(losses).mean()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        self.reward_model.save_pretrained(folder)


def _collate(comparisons: list[Comparison]) -> dict[str, Any]:
    return {"comparisons": comparisons}
