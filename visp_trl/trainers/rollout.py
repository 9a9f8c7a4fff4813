"""One micro-batch of scored candidates, and how it is collected."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from visp_trl.data.examples import PAIR
from visp_trl.data.rows import Row
from visp_trl.generation.sampler import Samples
from visp_trl.losses.ppo import token_kl
from visp_trl.policies.distribution import Targets
from visp_trl.policies.interface import IGNORED
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.mix import Scores


@dataclass
class Rollout:
    """Per-token tensors are (prompts, k, tokens), and 0 at padding. None has a gradient."""

    rows: list[Row]
    prompt: dict[str, Any]
    labels: Tensor | None
    """The references; None if no loss reads them."""
    candidates: Targets
    texts: list[list[str]]
    rewards: Tensor
    """(prompts, k): the weighted mix, NaN where no reward applies."""
    scores: Scores
    logprobs: Tensor
    reference_logprobs: Tensor
    values: Tensor | None
    is_tied: Tensor = field(init=False)
    """(prompts,): whether the rewards tell none of a prompt's comments apart, or for k = 1 none of the step's."""
    loss_mask: Tensor = field(init=False)
    """The tokens that the algorithm trains on. It sets this, and the next two if it has them."""
    advantages: Tensor = field(init=False)
    returns: Tensor | None = None
    told_apart: bool = True
    """Whether a reward has told any two comments apart yet, in this stage."""
    num_tokens: Tensor | float = 1.0
    num_completions: Tensor | float = 1.0
    label_tokens: Tensor | float = 1.0
    """These three are counts in the step's average micro-batch, over all processes. Divide sums by them."""

    def __post_init__(self) -> None:
        self.is_tied = ~self.has_winner
        self.loss_mask = self.candidates.mask & self.is_scored[..., None]
        self.advantages = torch.zeros_like(self.logprobs)

    @property
    def model_inputs(self) -> dict[str, Any]:
        return {**self.prompt, "labels": self.labels, "candidates": self.candidates}

    @property
    def kl(self) -> Tensor:
        return token_kl(self.logprobs, self.reference_logprobs, self.candidates.mask)

    @property
    def reward_parts(self) -> dict[str, Tensor]:
        """(prompts, k) for each reward, NaN where it does not apply."""
        return {name: self.rewards.new_tensor(part).view_as(self.rewards) for name, part in self.scores.parts.items()}

    @property
    def is_scored(self) -> Tensor:
        return ~self.rewards.isnan()

    @property
    def best(self) -> Tensor:
        """(prompts,): the index of the candidate with the highest reward."""
        return self.rewards.nan_to_num(-torch.inf).argmax(1)

    @property
    def worst(self) -> Tensor:
        return self.rewards.nan_to_num(torch.inf).argmin(1)

    @property
    def has_winner(self) -> Tensor:
        """(prompts,): whether the best candidate beats any other."""
        return (self.rewards.gather(1, self.best[:, None]) > self.rewards).any(1)

    @property
    def differs_from_best(self) -> Tensor:
        """(prompts, k): whether a candidate is scored, and its text is not the best one's."""
        pairs = zip(self.texts, self.best.tolist(), strict=True)
        differs = [[text != texts[best] for text in texts] for texts, best in pairs]
        return torch.tensor(differs, device=self.rewards.device) & self.is_scored

    def token_mean(self, per_token: Tensor) -> Tensor:
        """Over the tokens that the step trains on."""
        return (per_token * self.loss_mask).sum() / self.num_tokens

    def tokens_of(self, index: Tensor) -> Tensor:
        """A mask of one candidate's tokens for each prompt."""
        is_chosen = torch.arange(self.rewards.shape[1], device=index.device) == index[:, None]
        return self.candidates.mask & (is_chosen & self.is_scored)[..., None]


def scored_rollout(
    rows: Sequence[Row],
    prompt: dict[str, Any],
    labels: Tensor | None,
    samples: Samples,
    reference_logprobs: Tensor,
    processor: PolicyProcessor,
    score: Callable[..., Scores],
) -> Rollout:
    """`score` has the arguments of `RewardMix.score`."""
    ids, k = samples.token_lists(), samples.logprobs.shape[1]
    texts = processor.decode(ids)
    scores = score(rows, [processor.prompt(row) for row in rows], texts, ids)
    return Rollout(
        rows=list(rows),
        prompt=prompt,
        labels=labels,
        candidates=samples.candidates,
        texts=[texts[start : start + k] for start in range(0, len(texts), k)],
        rewards=samples.logprobs.new_tensor(scores.total).view(len(rows), k),
        scores=scores,
        logprobs=samples.logprobs,
        reference_logprobs=reference_logprobs,
        values=samples.values,
    )


def has_pair(row: Row) -> bool:
    return all(row.get(side) for side in PAIR)


def table_pairs(rows: Sequence[Row], processor: PolicyProcessor, device: torch.device) -> Targets:
    """Each row's own `chosen` and `rejected`, in place of samples."""
    ids = (
        processor.completion_labels([str(row[side]) for row in rows for side in PAIR]).to(device).unflatten(0, (-1, 2))
    )
    return Targets(ids.clamp(min=0), ids != IGNORED)


def prefer_chosen(rows: Sequence[Row], *_: Any) -> Scores:
    return Scores([1.0, 0.0] * len(rows), {})
