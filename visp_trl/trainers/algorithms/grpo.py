"""GRPO: a completion is compared with its prompt's others, and the KL is part of the loss."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from visp_trl.losses.grpo import group_advantages, grpo_loss
from visp_trl.policies.interface import PolicyOutput
from visp_trl.settings.algorithms import Algorithm
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

ALGORITHM = Algorithm(title="GRPO", plain=True, defaults={"kl_coef": 0.04}, needs_group=True, order=2)


def prepare(rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> list[Rollout]:
    return [
        replace(rollout, advantages=group_advantages(rollout.rewards)[..., None] * rollout.loss_mask)
        for rollout in rollouts
    ]


def update(rollout: Rollout, outputs: PolicyOutput, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
    old, reference = rollout.logprobs, rollout.reference_logprobs
    losses = grpo_loss(
        outputs.logprobs, old, reference, rollout.advantages, rollout.loss_mask, args.clip_range, args.kl_coef
    )
    loss = losses.sum() / rollout.num_completions
    return loss, {"loss/grpo": loss}
