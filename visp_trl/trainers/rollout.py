"""One micro-batch of scored candidates, and the pairs of a table that can take the place of samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from visp_trl.data.examples import PAIR
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.losses.ppo import token_kl
from visp_trl.policies.distribution import Targets
from visp_trl.policies.interface import IGNORED
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.weighted_sum import Scores
from visp_trl.settings.algorithms import ALGORITHMS


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One micro-batch of prompts, each with k scored completions. `dataclasses.replace` gives a changed copy.

    Per-token tensors are 0 at padding, and no tensor has a gradient. The three counts are those of the step's average
    micro-batch over all processes: dividing a sum by one of them weighs all of the step's tokens or completions alike.

    Attributes:
        rows: (prompts,): the examples.
        prompt: What the policy's processor made of them.
        labels: (prompts, tokens): the reference completions, or None if no loss reads them.
        candidates: The completions' `ids` and `mask`, each (prompts, k, tokens).
        texts: (prompts, k): the same completions, decoded.
        rewards: (prompts, k): the weighted sum of the rewards, NaN where none applies.
        scores: (prompts * k,): each reward's own scores, and what it logged.
        logprobs: (prompts, k, tokens): under the policy that sampled the completions.
        reference_logprobs: (prompts, k, tokens): under the reference policy.
        reference_logits: (prompts, k, tokens, vocabulary): its logits, if a loss `needs` them.
        values: (prompts, k, tokens): the value head's estimates, or None without one.
        is_tied: (prompts,): whether the rewards tell none of a prompt's completions apart; for k = 1, the step's.
        told_apart: Whether a reward has told any two completions apart yet, in this stage.
        loss_mask: (prompts, k, tokens): the tokens to train on. An algorithm gets those of all scored completions.
        advantages: (prompts, k, tokens): zeros, unless the algorithm gives them.
        returns: (prompts, k, tokens): the value head's targets, if the algorithm gives them.
        num_tokens: The count of tokens in `loss_mask`.
        num_completions: The count of completions that have any.
        label_tokens: The count of tokens in `labels`.
    """

    rows: list[Row]
    prompt: dict[str, Any]
    labels: Tensor | None
    candidates: Targets
    texts: list[list[str]]
    rewards: Tensor
    scores: Scores
    logprobs: Tensor
    reference_logprobs: Tensor
    reference_logits: Tensor | None = None
    values: Tensor | None
    is_tied: Tensor
    told_apart: bool = True
    loss_mask: Tensor
    advantages: Tensor
    returns: Tensor | None = None
    num_tokens: Tensor | float = 1.0
    num_completions: Tensor | float = 1.0
    label_tokens: Tensor | float = 1.0

    @property
    def model_inputs(self) -> dict[str, Any]:
        return {**self.prompt, "labels": self.labels, "candidates": self.candidates}

    @property
    def kl(self) -> Tensor:
        """(prompts, k, tokens): each token's log(π / π_ref), at the time of sampling."""
        return token_kl(self.logprobs, self.reference_logprobs, self.candidates.mask)

    @property
    def reward_parts(self) -> dict[str, Tensor]:
        """(prompts, k) for each reward, NaN where it does not apply."""
        return {name: self.rewards.new_tensor(part).view_as(self.rewards) for name, part in self.scores.parts.items()}

    @property
    def is_scored(self) -> Tensor:
        """(prompts, k): whether any reward applies to a candidate."""
        return ~self.rewards.isnan()

    @property
    def best(self) -> Tensor:
        """(prompts,): the index of the candidate with the highest reward."""
        return self.rewards.nan_to_num(-torch.inf).argmax(1)

    @property
    def worst(self) -> Tensor:
        """(prompts,): the index of the candidate with the lowest reward."""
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
        """The mean of a (prompts, k, tokens) tensor over the tokens that the step trains on."""
        return (per_token * self.loss_mask).sum() / self.num_tokens

    def tokens_of(self, index: Tensor) -> Tensor:
        """(prompts, k, tokens): a mask of the tokens of each prompt's candidate at `index`, (prompts,)."""
        is_chosen = torch.arange(self.rewards.shape[1], device=index.device) == index[:, None]
        return self.candidates.mask & (is_chosen & self.is_scored)[..., None]


def uses_table_pairs(algorithm: str, k: int, rows: Sequence[Row]) -> bool:
    """Whether the rows' own pairs take the place of samples. Refuses what the algorithm could not learn from."""
    if ALGORITHMS[algorithm].takes_pairs and any(row.get(side) for row in rows for side in PAIR):
        if lacking := [str(row.get("id", index + 1)) for index, row in enumerate(rows) if not all(map(row.get, PAIR))]:
            raise UserError(f"Row {', '.join(lacking[:10])} lacks `chosen` or `rejected`, which other rows have.")
        return True
    if ALGORITHMS[algorithm].needs_group and k < 2:
        raise UserError(f"{algorithm} compares a prompt's completions, so --ppo_k must be 2 or more.")
    return False


def table_pairs(rows: Sequence[Row], processor: PolicyProcessor, device: torch.device) -> Targets:
    """Each row's own `chosen` and `rejected`, in place of samples."""
    texts = [str(row[side]) for row in rows for side in PAIR]
    ids = processor.completion_labels(texts).to(device).unflatten(0, (-1, 2))
    return Targets(ids.clamp(min=0), ids != IGNORED)
