"""The distribution that comments are drawn from. Sampling and rescoring both go through it, so they agree."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visp_trl.runtime import compute_dtype

# On a CPU, a chunk of fp32 logits should stay in the processor's cache.
_ROWS_PER_CHUNK = {"cpu": 16}
_ROWS_PER_ACCELERATOR_CHUNK = 2048


@dataclass(frozen=True)
class SamplingRules:
    eos_token_id: int
    banned_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    min_new_tokens: int = 0
    max_new_tokens: int = 64

    def apply(self, logits: Tensor, positions: Tensor, support: Tensor | None = None) -> Tensor:
        """New fp32 logits, (tokens, vocabulary), for tokens at `positions` of their comments.

        `support` (tokens, top_k) holds the ids that top-k left when the token was drawn. Keeping it fixed keeps a
        sampled token possible after the policy has moved.
        """
        logits = logits.to(torch.float32, copy=True)
        if self.temperature != 1:
            logits /= self.temperature
        logits[:, list(self.banned_token_ids)] = -torch.inf
        if self.min_new_tokens:
            logits[:, self.eos_token_id].masked_fill_(positions < self.min_new_tokens, -torch.inf)
        return logits if support is None else restrict(logits, support)


def restrict(logits: Tensor, support: Tensor) -> Tensor:
    return torch.full_like(logits, -torch.inf).scatter(1, support, logits.gather(1, support))


class Targets(NamedTuple):
    """Comments to score: `ids` and `mask` are (prompts, comments, tokens). Without rules, the plain softmax."""

    ids: Tensor
    mask: Tensor
    rules: SamplingRules | None = None
    support: Tensor | None = None

    def packed(self) -> "PackedTargets":
        positions = self.mask.nonzero()[:, -1]
        support = None if self.support is None else self.support[self.mask]
        return PackedTargets(self.ids[self.mask], positions, self.rules, support)


class PackedTargets(NamedTuple):
    ids: Tensor
    positions: Tensor
    rules: SamplingRules | None
    support: Tensor | None

    def log_softmax(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        if self.rules:
            logits = self.rules.apply(
                logits, self.positions[rows], None if self.support is None else self.support[rows]
            )
        return torch.log_softmax(logits, dim=-1, dtype=torch.float32)


def token_logprobs(logits: Tensor, targets: PackedTargets) -> Tensor:
    """(tokens, vocabulary) gives (tokens,)."""
    return targets.log_softmax(logits).gather(1, targets.ids[:, None]).squeeze(1)


def projected_logprobs(states: Tensor, weight: Tensor, bias: Tensor, targets: PackedTargets) -> Tensor:
    """`token_logprobs(states @ weight.T + bias)`, holding one table of logits where autograd would hold four."""
    dtype = compute_dtype(weight)
    return _ProjectedLogprobs.apply(
        states.to(dtype), weight.to(dtype), bias.to(dtype), targets, torch.is_grad_enabled()
    )


class _ProjectedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: PackedTargets, train: bool) -> Tensor:
        table = states @ weight.T  # the bias would cost a pass over the whole table here
        logprobs = table.new_empty(len(table), dtype=torch.float32)
        size = _ROWS_PER_CHUNK.get(table.device.type, _ROWS_PER_ACCELERATOR_CHUNK)
        for start in range(0, len(table), size):
            rows = slice(start, start + size)
            chunk, ids = targets.log_softmax(table[rows].add_(bias), rows), targets.ids[rows, None]
            chosen = chunk.gather(1, ids)
            logprobs[rows] = chosen.squeeze(1)
            if train:  # softmax - one-hot, which is minus the gradient, takes the place of the logits
                table[rows] = chunk.exp_().scatter_(1, ids, chosen.expm1())
        ctx.save_for_backward(states, weight, table)
        ctx.temperature = targets.rules.temperature if targets.rules else 1.0
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, table = ctx.saved_tensors
        scale = -gradient[:, None] / ctx.temperature
        for_states = ((table @ weight) * scale).to(states.dtype)
        for_weight = table.T @ (states * scale).to(table.dtype) if ctx.needs_input_grad[1] else None
        return for_states, for_weight, None, None, None
