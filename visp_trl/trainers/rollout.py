"""One micro-batch of sampled, scored candidates."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from visp_trl.data.rows import Row
from visp_trl.models.distribution import Targets


@dataclass
class Rollout:
    """Per-token tensors are (prompts, k, tokens), and 0 at padding. None has a gradient."""

    rows: list[Row]
    prompt: dict[str, Any]
    labels: Tensor
    candidates: Targets
    texts: list[list[str]]
    rewards: Tensor
    """(prompts, k): the weighted mix."""
    reward_parts: dict[str, Tensor]
    """(prompts, k) for each reward, NaN where it does not apply."""
    logprobs: Tensor
    kl: Tensor
    values: Tensor | None
    advantages: Tensor
    returns: Tensor | None
    ppo_mask: Tensor
    """The tokens that PPO trains on."""
    ppo_tokens: Tensor | float = 1.0
    label_tokens: Tensor | float = 1.0
    """These two count tokens in the step's average micro-batch, over all processes. Divide sums by them."""

    @property
    def model_inputs(self) -> dict[str, Any]:
        return {**self.prompt, "labels": self.labels, "candidates": self.candidates}

    @property
    def best(self) -> Tensor:
        """(prompts,): the index of the candidate with the highest reward."""
        return self.rewards.argmax(1)

    @property
    def differs_from_best(self) -> Tensor:
        """(prompts, k): whether a candidate's text is not the best one's."""
        pairs = zip(self.texts, self.best.tolist(), strict=True)
        return torch.tensor(
            [[text != texts[best] for text in texts] for texts, best in pairs], device=self.rewards.device
        )
