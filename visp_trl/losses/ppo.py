"""PPO's terms. Per-token tensors are (prompts, k, tokens), and `mask` marks the tokens that count."""

import torch
from torch import Tensor


def ppo_weight(step: int, ramp_steps: float, final: float = 1.0) -> float:
    """λ_ppo: 0 at the first step, rising linearly to `final` over `ramp_steps`."""
    return final * min(1.0, step / ramp_steps) if ramp_steps > 0 else final


def token_kl(logprobs: Tensor, reference_logprobs: Tensor, mask: Tensor) -> Tensor:
    """log(π / π_ref) for each token. Over a sampled comment it sums to an estimate of the KL divergence."""
    return (logprobs - reference_logprobs) * mask


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """-β·KL at every token, plus the comment's score (prompts, k) at its last."""
    is_last = torch.arange(mask.shape[-1], device=mask.device) == mask.sum(-1, keepdim=True) - 1
    return scores[..., None] * is_last - kl_coef * kl


def clipped_policy_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """-min(ratio·A, clip(ratio, 1 ± ε)·A) for each token."""
    ratio = torch.exp(logprobs - old_logprobs)
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_range, 1 + clip_range) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> Tensor:
    """Half the larger squared error of the value and of the value kept within `clip_range` of the old one."""
    clipped = old_values + (values - old_values).clamp(-clip_range, clip_range)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
