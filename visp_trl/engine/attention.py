"""Attention for a packed batch: each row's own tokens attend to that row alone.

A mask over all the packed tokens would do many times the work, and would rule out FlashAttention. The layout travels
down to each layer as a keyword argument, so gradient checkpointing finds it again.
"""

import copy
import sys
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from visp_trl.engine.prefixes import Branch, Packing
from visp_trl.models.kernels import grouped_attention

LAYOUT = "shared_prompt_layout"
_IMPLEMENTATION = "visp_trl_shared_prompts"


class Layout(Protocol):
    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        """Three of (rows, heads, tokens, width) give (rows, tokens, heads, width)."""


class _RoutedConfig:
    """What an attention layer sees of its config. The model's own stays stock, for its masks, its files and TRL."""

    _attn_implementation = _IMPLEMENTATION

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stock, name)


def route_attention(decoder: nn.Module) -> None:
    """Have the decoder's attention layers obey a layout, in the calls that bring one."""
    for module in decoder.modules():
        if hasattr(module, "is_causal") and hasattr(module, "layer_idx"):
            vars(module)["config"] = _RoutedConfig(module.config)


def stock_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Any:
    """The attention function that the model was loaded with."""
    name = module.config.stock._attn_implementation
    eager = sys.modules[type(module).__module__].eager_attention_forward
    if name not in ("eager", "sdpa"):  # these look their kernel up by the config's name
        module = copy.copy(module)
        module.config = module.config.stock
    return ALL_ATTENTION_FUNCTIONS.get_interface(name, eager)(module, query, key, value, mask, **options)


def is_plain(options: dict[str, Any]) -> bool:
    """Whether this is softmax attention with no cap on its scores and no sink."""
    return options.get("softcap") is None and options.get("s_aux") is None


def window_of(module: Any, options: dict[str, Any]) -> int | None:
    """The layer's sliding window. Qwen2-MoE leaves it to the mask, and does not pass it on."""
    return options.get("sliding_window", getattr(module, "sliding_window", None))


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    layout: Layout | None = options.pop(LAYOUT, None)
    if layout is None:
        return stock_attention(module, query, key, value, attention_mask, **options)
    return layout.attend(module, query, key, value, attention_mask, **options), None


AttentionInterface.register(_IMPLEMENTATION, _attention)


class Branches:
    """The layout of a packed batch."""

    def __init__(self, packing: Packing, is_two_way: np.ndarray, device: torch.device) -> None:
        self.branches = [branch for branch in packing.branches if branch.computed]
        self.is_two_way = is_two_way
        self.query_counts = [branch.computed for branch in self.branches]
        self.key_counts = [branch.length for branch in self.branches]
        places = [packing.places[branch.row, branch.columns] for branch in self.branches]
        self.key_places = torch.from_numpy(np.concatenate(places)).to(device)
        self._made: dict[tuple[Any, ...], Any] = {}

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        padding = query.shape[2] - sum(self.query_counts)
        key, value = (states.index_select(2, self.key_places.to(states.device)) for states in (key, value))
        if "flash" in module.config.stock._attn_implementation and not self.is_two_way.any():
            query = query[:, :, : query.shape[2] - padding]
            outputs = [stock_attention(module, query, key, value, None, **options | self._flash_lengths(key.device))[0]]
        else:
            queries = query.split([*self.query_counts, padding], dim=2)
            rows = zip(
                self.branches, queries, key.split(self.key_counts, 2), value.split(self.key_counts, 2), strict=False
            )
            outputs = [self._attend_row(module, *row, options) for row in rows]
        # Padding sees nothing.
        return torch.cat([*outputs, outputs[0].new_zeros(1, padding, *outputs[0].shape[2:])], dim=1)

    def _attend_row(
        self, module: Any, branch: Branch, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        window, rate, scale = window_of(module, options), options["dropout"], options["scaling"]
        window = window if window and window < branch.length else None
        if not is_plain(options):
            eager = sys.modules[type(module).__module__].eager_attention_forward
            return eager(module, query, key, value, self._mask(branch, window, query, 1), **options)[0]
        if window or branch.borrowed > branch.computed or self.is_two_way[branch.row].any():
            mask = self._mask(branch, window, query, query.shape[1] // key.shape[1])
            return grouped_attention(query, key, value, mask, rate, scale).transpose(1, 2)
        # The causal kernels skip half of the work, which more than pays for blank queries at the borrowed tokens.
        query = F.pad(query, (0, 0, branch.borrowed, 0)) if branch.borrowed else query
        return grouped_attention(query, key, value, None, rate, scale)[:, :, branch.borrowed :].transpose(1, 2)

    def _mask(self, branch: Branch, window: int | None, query: Tensor, copies: int) -> Tensor:
        """(1, 1, copies × queries, keys), made once for all layers and for all rows of one shape."""
        two_way = self.is_two_way[branch.row, branch.columns]
        name = (branch.borrowed, two_way.tobytes(), window, copies, query.dtype, query.device)
        if name not in self._made:
            keys = np.arange(branch.length)
            queries = keys[branch.borrowed :, None]
            runs = np.where(two_way, np.cumsum(~two_way), -1 - keys)
            visible = (keys <= queries) | (runs == runs[queries])
            if window:
                visible &= keys > queries - window
            self._made[name] = additive(torch.from_numpy(visible).to(query.device), query.dtype).repeat(1, 1, copies, 1)
        return self._made[name]

    def _flash_lengths(self, device: torch.device) -> dict[str, Any]:
        """With more keys than queries, FlashAttention aligns their ends, which is what a branch needs."""
        if (device,) not in self._made:
            sides = {"q": self.query_counts, "k": self.key_counts}
            self._made[device,] = {f"max_length_{side}": max(counts) for side, counts in sides.items()} | {
                f"cu_seq_lens_{side}": torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=device)
                for side, counts in sides.items()
            }
        return self._made[device,]
