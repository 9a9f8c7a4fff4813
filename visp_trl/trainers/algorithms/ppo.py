"""PPO: the KL is part of the reward, and advantages are whitened over the whole step."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from visp_trl.losses.advantages import gae, leave_one_out, moments, whiten
from visp_trl.losses.ppo import clipped_policy_loss, clipped_value_loss, token_rewards
from visp_trl.policies.interface import PolicyOutput
from visp_trl.settings.algorithms import Algorithm
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

ALGORITHM = Algorithm(title="PPO", uses_estimator=True, value_head="with_gae", order=1)


def prepare(rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> list[Rollout]:
    rollouts = [_with_advantages(rollout, args) for rollout in rollouts]
    totals = total(torch.stack([moments(rollout.advantages, rollout.loss_mask) for rollout in rollouts]).sum(0))
    prepared = []
    for rollout in rollouts:
        mask = rollout.loss_mask
        advantages = whiten(rollout.advantages, mask, totals) if args.whiten_advantages else rollout.advantages
        if args.best_only:
            mask = mask & rollout.tokens_of(rollout.best)
        prepared.append(replace(rollout, advantages=advantages, loss_mask=mask))
    return prepared


def _with_advantages(rollout: Rollout, args: PPOConfig) -> Rollout:
    mask, rewards = rollout.loss_mask, rollout.rewards.nan_to_num()
    if rollout.values is None and args.k > 1:  # the only scored completion of a prompt has no baseline
        mask = mask & (rollout.is_scored.sum(1) > 1)[:, None, None]
    if rollout.values is None and (args.k > 1 or args.whiten_advantages):
        rewards = rewards.masked_fill(rollout.is_tied[:, None], 0)  # their baseline would cancel them, inexactly
    shaped = token_rewards(rewards, rollout.kl, rollout.candidates.mask, args.kl_coef)
    if rollout.values is None:
        return replace(rollout, loss_mask=mask, advantages=leave_one_out(shaped, mask))
    advantages = gae(shaped, rollout.values, mask, args.gamma, args.gae_lambda)
    return replace(rollout, advantages=advantages, returns=advantages + rollout.values)


def update(rollout: Rollout, outputs: PolicyOutput, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
    loss = rollout.token_mean(
        clipped_policy_loss(outputs.logprobs, rollout.logprobs, rollout.advantages, args.clip_range)
    )
    if rollout.values is None or rollout.returns is None:
        return loss, {"loss/ppo": loss}
    value = rollout.token_mean(
        clipped_value_loss(outputs.values, rollout.values, rollout.returns, args.value_clip_range)
    )
    return loss + args.value_coef * value, {"loss/ppo": loss, "loss/value": value}
