"""The loss that a reward is learnt with."""

from torch import Tensor
from torch.nn import functional as F


def preference_loss(chosen: Tensor, rejected: Tensor, centring: float) -> Tensor:
    """Bradley-Terry, on scores of shape (pairs,). The second term keeps the scores near 0, as in TRL."""
    return -F.logsigmoid(chosen - rejected).mean() + centring * (chosen + rejected).square().mean()
