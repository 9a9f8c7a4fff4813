"""Advantage estimators. Tensors are (prompts, k, tokens), with rewards and values 0 at padding."""

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = Σ_l (γλ)^l · δ_{t+l}, where δ_t = r_t + γ·V_{t+1} - V_t and V is 0 after the last token."""
    next_values = torch.nn.functional.pad(values[..., 1:], (0, 1))
    deltas = (rewards + gamma * next_values - values) * mask
    positions = torch.arange(rewards.shape[-1], device=rewards.device)
    discounts = ((gamma * lam) ** (positions[:, None] - positions).clamp(min=0)).tril()
    return deltas @ discounts.to(deltas.dtype)


def leave_one_out(rewards: Tensor, mask: Tensor) -> Tensor:
    """A comment's return minus the mean return of its prompt's other comments, at each of its tokens.

    A comment with no token in `mask` is none of them. With no other comment, the baseline is 0.
    """
    counts = mask.any(-1)
    returns = rewards.sum(-1) * counts
    others = (returns.sum(-1, keepdim=True) - returns) / (counts.sum(-1, keepdim=True) - 1).clamp(min=1)
    return (returns - others)[..., None] * mask


def moments(values: Tensor, mask: Tensor) -> Tensor:
    """Count, sum and sum of squares, which add up over micro-batches and processes."""
    chosen = values.float() * mask
    return torch.stack([mask.sum().float(), chosen.sum(), chosen.square().sum()])


def whiten(values: Tensor, mask: Tensor, totals: Tensor) -> Tensor:
    """Mean 0 and variance 1 by `moments`. The floor on the variance keeps equal rewards from amplifying rounding."""
    count = totals[0].clamp(min=1)
    mean = totals[1] / count
    variance = (totals[2] / count - mean.square()).clamp(min=0)
    return (values - mean) * torch.rsqrt(variance + 1e-6) * mask
