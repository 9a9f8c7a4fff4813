"""The two losses of DIP's affective branch."""

import torch
from torch import Tensor
from torch.nn import functional as F


def polarity_loss(predicted: Tensor, lexicon: Tensor, mask: Tensor) -> Tensor:
    """Mean squared error of the tokens' polarities. All are (posts, tokens)."""
    return ((predicted.float() - lexicon).square() * mask).sum() / mask.sum().clamp(min=1)


def sentiment_contrast_loss(
    image_embedding: Tensor, text_embedding: Tensor, image_polarity: Tensor, text_polarity: Tensor, temperature: float
) -> Tensor:
    """KL(target ‖ softmax(cosine / temperature)) over the batch's texts, averaged over its images.

    The target is proportional to exp(-|polarity difference|). Embeddings are (posts, width), polarities (posts,).
    """
    cosines = F.normalize(image_embedding.float(), dim=-1) @ F.normalize(text_embedding.float(), dim=-1).T
    target = torch.softmax(-(image_polarity[:, None] - text_polarity[None, :]).float().abs(), dim=-1).detach()
    return F.kl_div(torch.log_softmax(cosines.float() / temperature, dim=-1), target, reduction="batchmean")
