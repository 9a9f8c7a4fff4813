"""PPO: the KL is part of the reward, and advantages are whitened over the whole step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from visp_trl.losses.advantages import gae, leave_one_out, moments, whiten
from visp_trl.losses.ppo import clipped_policy_loss, clipped_value_loss, token_rewards
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout


def prepare(rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> None:
    for rollout in rollouts:
        if rollout.values is None and args.k > 1:  # the only scored comment of a prompt has no baseline
            rollout.loss_mask = rollout.loss_mask & (rollout.is_scored.sum(1) > 1)[:, None, None]
        mask = rollout.loss_mask
        rewards = rollout.rewards.nan_to_num()
        if rollout.values is None and (args.k > 1 or args.whiten_advantages):
            rewards = rewards.masked_fill(rollout.is_tied[:, None], 0)  # their baseline would cancel them, inexactly
        shaped = token_rewards(rewards, rollout.kl, rollout.candidates.mask, args.kl_coef)
        if rollout.values is None:
            rollout.advantages = leave_one_out(shaped, mask)
        else:
            rollout.advantages = gae(shaped, rollout.values, mask, args.gamma, args.gae_lambda)
            rollout.returns = rollout.advantages + rollout.values
    totals = total(torch.stack([moments(one.advantages, one.loss_mask) for one in rollouts]).sum(0))
    for rollout in rollouts:
        if args.whiten_advantages:
            rollout.advantages = whiten(rollout.advantages, rollout.loss_mask, totals)
        if args.best_only:
            rollout.loss_mask = rollout.loss_mask & rollout.tokens_of(rollout.best)


def update(rollout: Rollout, outputs: Any, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
    loss = rollout.token_mean(
        clipped_policy_loss(outputs.logprobs, rollout.logprobs, rollout.advantages, args.clip_range)
    )
    if rollout.values is None or rollout.returns is None:
        return loss, {"loss/ppo": loss}
    value = rollout.token_mean(
        clipped_value_loss(outputs.values, rollout.values, rollout.returns, args.value_clip_range)
    )
    return loss + args.value_coef * value, {"loss/ppo": loss, "loss/value": value}
