"""Fine-tune on each prompt's best comment. A prompt whose comments all tie has none."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from visp_trl.losses.best_of_n import winners_loss
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout


def prepare(rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> None:
    for rollout in rollouts:
        rollout.loss_mask = rollout.tokens_of(rollout.best) & rollout.has_winner[:, None, None]


def update(rollout: Rollout, outputs: Any, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
    loss = winners_loss(outputs.logprobs, rollout.loss_mask, rollout.num_tokens)
    return loss, {"loss/best_of_n": loss}
