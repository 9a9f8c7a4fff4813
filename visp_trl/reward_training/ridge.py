"""Fit a linear head to ratings, of which only the differences among one prompt's comments count."""

from collections.abc import Sequence

import torch
from torch import Tensor

_PENALTY = 2.0


def fit_head(features: Sequence[Tensor], ratings: Sequence[Tensor], blocks: Sequence[int]) -> Tensor:
    """Ridge regression. Each prompt has (comments, features) and (comments,).

    The features come in `blocks` of so many. Each block gets the same variance, so that a wide one drowns no other.
    """
    inputs = torch.cat([own - own.mean(0) for own in features]).double()
    outputs = torch.cat([own - own.mean() for own in ratings]).double()
    widths = torch.tensor(blocks).repeat_interleave(torch.tensor(blocks))
    spread = inputs.std(0, correction=0)
    scale = torch.where(spread > 0, 1 / (spread * widths.sqrt()), 0)
    inputs *= scale
    weights = torch.linalg.solve(inputs.T @ inputs + _PENALTY * torch.eye(len(scale)), inputs.T @ outputs)
    return (weights * scale).float()
