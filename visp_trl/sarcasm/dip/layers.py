"""DIP's layers. In evaluation mode none of them lets one row of a batch affect another."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class CorrelationPooling(nn.Module):
    """Weight patches and tokens by their correlation, and average each side into one vector."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(1, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, patches: Tensor, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """(posts, patches, width), (posts, tokens, width) and (posts, tokens) give two of (posts, width)."""
        # Zeroing the padding before each convolution makes it equal to the convolution's own border.
        keep = mask[:, None, None, :]
        correlation = (patches @ tokens.transpose(1, 2))[:, None] / math.sqrt(tokens.shape[-1])
        scores = (self.second(F.relu(self.first(correlation * keep)) * keep) * keep)[:, 0].float()
        lengths = mask.sum(1, keepdim=True)
        patch_weights = torch.sigmoid(scores.sum(2) / lengths)
        token_weights = torch.sigmoid(scores.mean(1)) * mask
        return _weighted_mean(patches, patch_weights), _weighted_mean(tokens, token_weights)


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True).clamp(min=1e-6)


class SentimentHead(nn.Module):
    """Gives a state's sentiment embedding and its polarity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Linear(width, width)
        self.polarity = nn.Linear(width, 1)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        embedding = F.relu(self.embed(states))
        return embedding, self.polarity(embedding).squeeze(-1).float()


class VarianceWeighting(nn.Module):
    """Stress the channels that vary between posts, by running statistics."""

    mean: Tensor
    variance: Tensor
    momentum = 0.1

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, vectors: Tensor) -> Tensor:
        weighted = vectors * (1 + F.normalize(self.variance, dim=0))
        if self.training:
            seen = vectors.detach().float()
            self.variance.lerp_((seen - self.mean).square().mean(0), self.momentum)
            self.mean.lerp_(seen.mean(0), self.momentum)
        return weighted


class CosineBanks(nn.Module):
    """The latest image-text cosines of plain posts (row 0) and sarcastic ones (row 1)."""

    values: Tensor
    seen: Tensor
    # Early cosines are almost equal, and a narrower Gaussian's density would swamp the logit.
    min_std = 0.1

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("values", torch.zeros(2, size))
        self.register_buffer("seen", torch.zeros(2, dtype=torch.long))

    def forward(self, cosines: Tensor) -> Tensor:
        """p_sarcastic(cosine) - p_plain(cosine), or 0 until both banks hold two values."""
        filled = torch.arange(self.values.shape[1], device=cosines.device) < self.seen[:, None]
        count = filled.sum(1).clamp(min=1)
        values = self.values.float()
        mean = (values * filled).sum(1) / count
        std = (((values - mean[:, None]).square() * filled).sum(1) / count).sqrt().clamp(min=self.min_std)
        density = torch.exp(-0.5 * ((cosines[:, None] - mean) / std).square()) / (std * math.sqrt(2 * math.pi))
        return (density[:, 1] - density[:, 0]) * (self.seen.min() >= 2)

    @torch.no_grad()
    def remember(self, cosines: Tensor, labels: Tensor) -> None:
        size = self.values.shape[1]
        for label in (0, 1):
            new = cosines[labels == label][-size:]
            self.values[label] = torch.cat([new.flip(0), self.values[label]])[:size]
            self.seen[label] += len(new)
