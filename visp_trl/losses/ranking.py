"""A loss that makes the better of two candidates the likelier."""

from torch import Tensor
from torch.nn import functional as F


def ranking_loss(logprobs: Tensor, mask: Tensor, rewards: Tensor) -> Tensor:
    """-log σ(s_i - s_j) over each prompt's pairs with r_i > r_j, averaged over pairs and then prompts.

    `logprobs` and `mask` are (prompts, k, tokens), and `rewards` is (prompts, k). A candidate's s is its mean token
    log-probability, so that length decides nothing. A prompt whose rewards are all equal adds 0.
    """
    scores = (logprobs * mask).sum(-1) / mask.sum(-1).clamp(min=1)
    better = rewards[:, :, None] > rewards[:, None, :]
    losses = -F.logsigmoid(scores[:, :, None] - scores[:, None, :])
    return ((losses * better).sum((1, 2)) / better.sum((1, 2)).clamp(min=1)).mean()
