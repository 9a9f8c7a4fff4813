"""The distribution that completions are sampled from. Sampling and rescoring both go through it, so they agree."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from visp_trl.runtime import LARGEST_KEPT_BYTES, compute_dtype

# On a CPU, a chunk of fp32 logits should stay in the processor's cache.
_ROWS_PER_CHUNK = {"cpu": 16}
_ROWS_PER_ACCELERATOR_CHUNK = 2048
_COLUMNS_PER_PRODUCT = 1024


@dataclass(frozen=True)
class SamplingRules:
    """What turns a policy's logits into the distribution that is sampled from."""

    end_token_ids: tuple[int, ...]
    banned_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    min_new_tokens: int = 0
    max_new_tokens: int = 64

    def apply(self, logits: Tensor, positions: Tensor, support: Tensor | None = None) -> Tensor:
        """New fp32 logits, (tokens, vocabulary), for tokens at `positions` of their completions.

        `support` (tokens, top_k) holds the ids that top-k left when the token was drawn. Keeping it fixed keeps a
        sampled token possible after the policy has moved.
        """
        logits = logits.to(torch.float32, copy=True)
        if self.temperature != 1:
            logits /= self.temperature
        logits.index_fill_(1, _on_device(self.banned_token_ids, logits.device), -torch.inf)
        for end in self.end_token_ids if self.min_new_tokens else ():
            logits[:, end].masked_fill_(positions < self.min_new_tokens, -torch.inf)
        if support is None:
            return logits
        return torch.full_like(logits, -torch.inf).scatter(1, support, logits.gather(1, support))

    def is_end(self, ids: Tensor) -> Tensor:
        return (ids[..., None] == _on_device(self.end_token_ids, ids.device)).any(-1)


@lru_cache(maxsize=16)
def _on_device(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Copying them at every token would make the host wait for an accelerator."""
    return torch.tensor(ids, dtype=torch.long, device=device)


class Targets(NamedTuple):
    """Completions to score: `ids` and `mask` are (prompts, completions, tokens). No `rules` means a plain softmax."""

    ids: Tensor
    mask: Tensor
    rules: SamplingRules | None = None
    support: Tensor | None = None

    def token_lists(self) -> list[list[list[int]]]:
        """The ids of each prompt's completions, without padding."""
        padded = self.ids.masked_fill(~self.mask, -1).tolist()
        return [[[token for token in completion if token >= 0] for completion in group] for group in padded]

    def packed(self) -> "PackedTargets":
        real = self.mask.nonzero(as_tuple=True)
        return PackedTargets(self.ids[real], real[-1], self.rules, None if self.support is None else self.support[real])


class PackedTargets(NamedTuple):
    """The real tokens of some `Targets`, end to end, each with its position in its completion."""

    ids: Tensor
    positions: Tensor
    rules: SamplingRules | None
    support: Tensor | None

    def log_softmax(self, logits: Tensor, rows: slice = slice(None)) -> Tensor:
        if self.rules:
            support = None if self.support is None else self.support[rows]
            logits = self.rules.apply(logits, self.positions[rows], support)
        return torch.log_softmax(logits, dim=-1, dtype=torch.float32)


def token_logprobs(logits: Tensor, targets: PackedTargets) -> Tensor:
    """The (tokens,) log-probabilities of the targets, from (tokens, vocabulary) logits."""
    return targets.log_softmax(logits).gather(1, targets.ids[:, None]).squeeze(1)


def projected_logprobs(states: Tensor, weight: Tensor, bias: Tensor | None, targets: PackedTargets) -> Tensor:
    """`token_logprobs(states @ weight.T + bias)`, holding one table of logits where autograd would hold four."""
    dtype = compute_dtype(weight)
    return _ProjectedLogprobs.apply(
        states.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), targets, torch.is_grad_enabled()
    )


class _ProjectedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: PackedTargets, train: bool
    ) -> Tensor:
        logprobs = states.new_empty(len(states), dtype=torch.float32)
        size = _ROWS_PER_CHUNK.get(states.device.type, _ROWS_PER_ACCELERATOR_CHUNK)
        blocks, first = [], 0
        for block_states in states.tensor_split(_blocks_of_table(states, weight)):
            block = _logits(block_states, weight)  # the bias would cost a pass over the whole block here
            for logits in block.split(size):
                rows = slice(first, first := first + len(logits))
                chunk = targets.log_softmax(logits if bias is None else logits.add_(bias), rows)
                ids = targets.ids[rows, None]
                chosen = chunk.gather(1, ids)
                logprobs[rows] = chosen.squeeze(1)
                if train:  # softmax - one-hot, which is minus the gradient, takes the place of the logits
                    logits.copy_(chunk.exp_().scatter_(1, ids, chosen.expm1()))
            blocks += [block] if train else []
        ctx.save_for_backward(states, weight, *blocks)
        ctx.temperature = targets.rules.temperature if targets.rules else 1.0
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, *blocks = ctx.saved_tensors
        scale = -gradient[:, None] / ctx.temperature
        for_states = (torch.cat([block @ weight for block in blocks]) * scale).to(states.dtype)
        for_weight = None
        if ctx.needs_input_grad[1]:
            for block, scaled in zip(blocks, (states * scale).to(weight.dtype).tensor_split(len(blocks)), strict=True):
                for_weight = block.T @ scaled if for_weight is None else for_weight.addmm_(block.T, scaled)
        return for_states, for_weight, None, None, None


def _logits(states: Tensor, weight: Tensor) -> Tensor:
    """`states @ weight.T`, in narrow parts on a CPU, where MKL is half as fast again that way."""
    if states.device.type != "cpu" or weight.dtype != torch.float32:
        return states @ weight.T
    return torch.cat([states @ part.T for part in weight.split(_COLUMNS_PER_PRODUCT)], dim=1)


def _blocks_of_table(states: Tensor, weight: Tensor) -> int:
    """How many blocks to cut the logits into. A CPU's heap keeps a small one, and faults a large one in anew."""
    rows = max(1, LARGEST_KEPT_BYTES // (len(weight) * weight.element_size()) - 1)
    return max(1, math.ceil(len(states) / rows)) if states.device.type == "cpu" else 1
