"""The paper's cross-entropy term."""

from torch import Tensor


def cross_entropy(label_logprobs: Tensor, reduction: str, tokens: Tensor | float) -> Tensor:
    """The references' negative log-likelihood, from (prompts, tokens) with 0 at padding.

    `mean` divides by `tokens`. `sum` is the paper's: summed over a comment's tokens, averaged over prompts.
    """
    return -label_logprobs.sum() / (tokens if reduction == "mean" else len(label_logprobs))
