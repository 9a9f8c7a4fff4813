"""Fine-tuning on the best of n samples."""

from torch import Tensor


def winners_loss(logprobs: Tensor, winners: Tensor, tokens: Tensor | float) -> Tensor:
    """The negative log-likelihood of the tokens that `winners` marks, over `tokens`. Both are (prompts, k, tokens)."""
    return -(logprobs * winners).sum() / tokens
