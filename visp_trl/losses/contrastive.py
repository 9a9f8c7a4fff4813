"""The paper's contrastive term."""

import torch
from torch import Tensor
from torch.nn import functional as F


def contrastive_loss(embeddings: Tensor, best: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """-log(exp(1/τ) / Σ_j exp(cos(g*, g_j)/τ)) over each prompt's negatives j, averaged over prompts.

    `embeddings` is (prompts, k, width), `best` (prompts,) indexes g*, and `negatives` (prompts, k) is boolean.
    A prompt with no negative adds 0. The numerator is constant, so the loss can be below 0.
    """
    unit = F.normalize(embeddings.float(), dim=-1)
    anchors = unit[torch.arange(len(unit), device=unit.device), best]
    gaps = ((unit * anchors[:, None]).sum(-1) - 1) / temperature
    has_negative = negatives.any(-1)
    # A row of nothing but -inf would put NaN in the gradient.
    hidden = ~negatives & has_negative[:, None]
    return (gaps.masked_fill(hidden, -torch.inf).logsumexp(-1) * has_negative).mean()
