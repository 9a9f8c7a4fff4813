"""DPO on each prompt's best and worst comments. `kl_coef` is its β."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from visp_trl.losses.dpo import dpo_loss
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout


def prepare(rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> None:
    for rollout in rollouts:
        pair = rollout.tokens_of(rollout.best) | rollout.tokens_of(rollout.worst)
        rollout.loss_mask = pair & rollout.has_winner[:, None, None]


def update(rollout: Rollout, outputs: Any, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
    log_ratios = ((outputs.logprobs - rollout.reference_logprobs) * rollout.loss_mask).sum(-1)
    chosen, rejected = (log_ratios.gather(1, index[:, None])[:, 0] for index in (rollout.best, rollout.worst))
    share = rollout.has_winner / (rollout.num_completions / 2)
    loss = (dpo_loss(chosen, rejected, args.kl_coef) * share).sum()
    return loss, {"loss/dpo": loss, "pair_accuracy": ((chosen > rejected) * share).sum()}
