"""Attention in which a prompt's keys and values serve all its comments.

The decoder gets one long row of tokens and a `layout`, which Transformers hands down to each attention call. No cache
is involved in scoring, so gradient checkpointing changes nothing.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from visp_trl.models import kernels

SHARED_PROMPT = "visp_shared_prompt"
TOWER = "visp_tower"


class Layout(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, rate: float, scale: float
    ) -> Tensor:
        """Three of (1, heads, tokens, width) give (1, tokens, heads, width). `window` is a sliding layer's."""


class Trees:
    """Each prompt with its comments, as a run of tokens. `visible` says which of them each one attends to."""

    def __init__(self, visible: Sequence[Tensor], depths: Sequence[Tensor], keep: bool = False) -> None:
        self.depths, self.sizes = depths, [len(own) for own in depths]
        self.masks: dict[int | None, Sequence[Tensor]] = {None: visible}
        self.kept: dict[int, tuple[Tensor, Tensor]] | None = {} if keep else None
        """Each layer's keys and values, for a stepper to go on from."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int | None, rate: float, scale: float
    ) -> Tensor:
        if self.kept is not None:
            self.kept[layer] = key, value
        if window is not None and window not in self.masks:
            pairs = zip(self.masks[None], self.depths, strict=True)
            self.masks[window] = [mask & (depth[:, None] - depth < window) for mask, depth in pairs]
        runs = zip(
            *(states.split(self.sizes, dim=2) for states in (query, key, value)), self.masks[window], strict=True
        )
        outputs = [grouped_attention(q, k, v, mask, rate, scale) for q, k, v, mask in runs]
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def grouped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rate: float, scale: float) -> Tensor:
    """Query heads that share a key head are laid one after another, so the keys are never copied for them."""
    group = query.shape[1] // key.shape[1]
    stacked = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    masks = mask.repeat(*[1] * (mask.ndim - 2), group, 1)
    return kernels.attention(stacked, key.to(query.dtype), value.to(query.dtype), masks, rate, scale).reshape(
        query.shape
    )


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, Any]:
    layout: Layout | None = options.pop("layout", None)
    if layout is None:  # the stock model's own `forward` and `generate` keep working
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    window, rate, scale = options.get("sliding_window"), options["dropout"], options["scaling"]
    return layout.attend(module.layer_idx, query, key, value, window, rate, scale), None


def _in_tower(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    if attention_mask is None and not options.get("dropout") and kernels.suits_plain_products(query, key):
        return kernels.attention_by_products(query, key, value, options["scaling"]).transpose(1, 2).contiguous(), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)


AttentionInterface.register(SHARED_PROMPT, _attention)
AttentionInterface.register(TOWER, _in_tower)
for _name in (SHARED_PROMPT, TOWER):
    AttentionMaskInterface.register(_name, AttentionMaskInterface()["sdpa"])
