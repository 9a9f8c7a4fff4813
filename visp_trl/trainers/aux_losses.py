"""Losses that are added to PPO's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from visp_trl.errors import UserError
from visp_trl.losses.contrastive import contrastive_loss
from visp_trl.losses.cross_entropy import cross_entropy
from visp_trl.losses.ranking import ranking_loss
from visp_trl.trainers.ppo_config import PPOConfig
from visp_trl.trainers.rollout import Rollout


@dataclass(frozen=True)
class AuxLoss:
    """`function(rollout, outputs)` calls no model and returns a scalar: a mean over the micro-batch's prompts."""

    name: str
    function: Callable[[Rollout, Any], Tensor]
    weight: float = 1.0

    def __call__(self, rollout: Rollout, outputs: Any) -> Tensor:
        value = self.function(rollout, outputs)
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError(f"The auxiliary loss `{self.name}` must return a scalar tensor.")
        return value


def configured_losses(args: PPOConfig, has_references: bool) -> list[AuxLoss]:
    """The built-in losses that the config gives a weight."""

    def ce(rollout: Rollout, outputs: Any) -> Tensor:
        return cross_entropy(outputs.label_logprobs, args.ce_reduction, rollout.label_tokens)

    def contrastive(rollout: Rollout, outputs: Any) -> Tensor:
        return contrastive_loss(
            outputs.embeddings, rollout.best, rollout.differs_from_best, args.contrastive_temperature
        )

    def ranking(rollout: Rollout, outputs: Any) -> Tensor:
        return ranking_loss(outputs.logprobs, rollout.candidates.mask, rollout.rewards)

    losses = [
        AuxLoss("ce", ce, args.ce_weight * has_references),
        AuxLoss("contrastive", contrastive, args.contrastive_weight),
        AuxLoss("ranking", ranking, args.ranking_weight),
    ]
    return [loss for loss in losses if loss.weight]
