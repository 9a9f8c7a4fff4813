"""GRPO's terms (Shao et al. 2024). Per-token tensors are (prompts, k, tokens)."""

from torch import Tensor

from visp_trl.losses.ppo import clipped_policy_loss


def group_advantages(rewards: Tensor) -> Tensor:
    """(r - mean) / (standard deviation + 1e-4) among a prompt's comments, (prompts, k). NaN is left out, and gets 0."""
    differ = (rewards[:, :, None] > rewards[:, None]).flatten(1).any(1, keepdim=True)
    # The mean of equal rewards is rounded, and the division would magnify what that leaves.
    centred = (rewards - rewards.nanmean(1, keepdim=True)).nan_to_num() * differ
    freedom = ((~rewards.isnan()).sum(1, keepdim=True) - 1).clamp(min=1)
    return centred / ((centred.square().sum(1, keepdim=True) / freedom).sqrt() + 1e-4)


def grpo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    reference_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_range: float,
    kl_coef: float,
) -> Tensor:
    """Each comment's mean over its tokens of the clipped loss + β·(π_ref/π - log(π_ref/π) - 1): (prompts, k)."""
    gap = (reference_logprobs - logprobs) * mask
    per_token = clipped_policy_loss(logprobs, old_logprobs, advantages, clip_range) + kl_coef * (gap.expm1() - gap)
    return (per_token * mask).sum(-1) / mask.sum(-1).clamp(min=1)
