"""Attention over sequences laid end to end, so that no layer spends time on padding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from visp_trl.models.kernels import attention

# Sequences that share a call are kept apart by a mask, which wastes arithmetic; each call costs a fixed overhead.
_TOKENS_PER_CALL = {"cpu": 64}
_TOKENS_PER_ACCELERATOR_CALL = 2048


class PackedAttention:
    """Attention in which the i-th run of queries attends only to the i-th run of keys."""

    def __init__(
        self, query_lengths: Sequence[int], key_lengths: Sequence[int], device: torch.device, causal: bool = False
    ) -> None:
        budget = _TOKENS_PER_CALL.get(device.type, _TOKENS_PER_ACCELERATOR_CALL)
        calls: list[tuple[list[int], list[int]]] = []
        for queries, keys in zip(query_lengths, key_lengths, strict=True):
            if not calls or max(sum(calls[-1][0]) + queries, sum(calls[-1][1]) + keys) > budget:
                calls.append(([], []))
            calls[-1][0].append(queries)
            calls[-1][1].append(keys)
        self.query_sizes = [sum(queries) for queries, _ in calls]
        self.key_sizes = [sum(keys) for _, keys in calls]
        self.masks = [_block_mask(queries, keys, causal, device) for queries, keys in calls]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, heads: int, dropout: float = 0.0) -> Tensor:
        """Attend: a (queries, width) query, and a (keys, width) key and value, give (queries, width)."""

        def runs(states: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
            return states.unflatten(-1, (heads, -1)).transpose(0, 1)[None].split(sizes, dim=2)

        queries, keys, values = runs(query, self.query_sizes), runs(key, self.key_sizes), runs(value, self.key_sizes)
        parts = zip(queries, keys, values, self.masks, strict=True)
        outputs = [attention(q, k, v, mask, dropout) for q, k, v, mask in parts if q.shape[2]]
        return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs]).flatten(1)


def _block_mask(queries: list[int], keys: list[int], causal: bool, device: torch.device) -> Tensor | None:
    if len(queries) == 1 and not causal:
        return None
    mask = torch.block_diag(*(torch.ones(size, dtype=torch.bool) for size in zip(queries, keys, strict=True)))
    return (mask.tril() if causal else mask).to(device)


def unpack(packed: Tensor, mask: Tensor) -> Tensor:
    """The inverse of `padded[mask]`, with zeros for padding."""
    return packed.new_zeros(*mask.shape, *packed.shape[1:]).index_put((mask,), packed)


def run_layer(function: Callable[..., Tensor], layer: Any, *inputs: Any) -> Tensor:
    """`function(layer, *inputs)`, recomputed in the backward pass if the layer has checkpointing on."""
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return checkpoint(function, layer, *inputs, use_reentrant=False)
    return function(layer, *inputs)
