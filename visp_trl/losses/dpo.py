"""DPO's loss (Rafailov et al. 2023)."""

from torch import Tensor
from torch.nn import functional as F


def dpo_loss(chosen: Tensor, rejected: Tensor, beta: float) -> Tensor:
    """-log σ(β·(chosen - rejected)) for each pair, where both are a whole comment's log(π / π_ref)."""
    return -F.logsigmoid(beta * (chosen - rejected))
