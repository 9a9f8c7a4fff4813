"""Faster CPU versions of dropout, attention and linear layers. On other devices each is the stock one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface

from visp_trl.errors import UserError
from visp_trl.runtime import compute_dtype

_PRIVATE_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise")
_ENCODER_ATTENTION = "visp_trl_encoder"
_TYPICAL_ROWS = 64
_FEW_ROWS = 32
_MOST_PATCHES = 1024
_FEW_QUERIES = 8  # with so few, converting the keys would cost more than it saves


def dropout(states: Tensor, rate: float) -> Tensor:
    """Dropout in which each 64-bit draw decides four elements, as the CPU's generator is serial. Exact to 1/65,536."""
    if not 0 < rate < 1 or states.device.type != "cpu":
        return F.dropout(states, rate)
    draws = torch.empty(-(-states.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: states.numel()].view(states.shape) >= int(rate * 2**16) - 2**15
    return states * kept * (1 / (1 - rate))


def without_cudnn_plans() -> AbstractContextManager[None]:
    """Avoid cuDNN's attention, which keeps a plan for each shape, while some calls bring new shapes without end."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, scale: float | None = None
) -> Tensor:
    """`scaled_dot_product_attention`, which on a CPU is faster in fp32 than in bf16 at these sizes."""
    if query.device.type != "cpu":
        with without_cudnn_plans():
            return F.scaled_dot_product_attention(query, key, value, mask, rate, scale=scale)
    if query.shape[2] <= _FEW_QUERIES and not torch.is_grad_enabled() and not rate:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    with torch.autocast("cpu", enabled=False):
        if not rate:
            with _saving_as(query.dtype):
                return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, scale=scale).to(
                    query.dtype
                )
        scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1)
        return (dropout(weights, rate) @ value.float()).to(query.dtype)


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float, scale: float
) -> Tensor:
    """Attention in which no key is copied for the query heads that share it.

    Without a mask it is causal. With one, those heads are laid one after another, so the mask repeats for each.
    """
    shape, dtype = (*query.shape[:3], value.shape[3]), value.dtype
    if mask is not None:
        query = query.reshape(len(query), key.shape[1], -1, query.shape[3])
    options: dict[str, Any] = {
        "dropout_p": rate,
        "scale": scale,
        "is_causal": mask is None,
        "enable_gqa": query.shape[1] > key.shape[1],
    }
    is_slow_in_low_precision = query.device.type == "cpu" and (query.shape[2] > _FEW_QUERIES or torch.is_grad_enabled())
    if not is_slow_in_low_precision:
        with without_cudnn_plans():
            states = (query.to(dtype), key.to(dtype), value, None if mask is None else mask.to(dtype))
            return F.scaled_dot_product_attention(*states, **options).reshape(shape)
    with torch.autocast("cpu", enabled=False), _saving_as(dtype):
        states = (query.float(), key.float(), value.float(), None if mask is None else mask.float())
        return F.scaled_dot_product_attention(*states, **options).to(dtype).reshape(shape)


def suits_plain_products(query: Tensor, key: Tensor) -> bool:
    is_frozen_bf16 = query.dtype == torch.bfloat16 and not torch.is_grad_enabled()
    return query.device.type == "cpu" and is_frozen_bf16 and query.shape == key.shape and key.shape[2] <= _MOST_PATCHES


def attention_by_products(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Unmasked attention, two heads at a time: their scores stay in a CPU's cache, which in bf16 halves the time."""
    pairs = zip(*(states.flatten(0, 1).split(2) for states in (query, key, value)), strict=True)
    return torch.cat([(q * scale @ k.mT).softmax(-1) @ v for q, k, v in pairs]).view(query.shape)


def tune_encoder(config: Any) -> None:
    """Have a frozen vision encoder with this config use `attention_by_products` where that is faster."""
    config._attn_implementation = _ENCODER_ATTENTION


def _encoder_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    if attention_mask is None and not options.get("dropout") and suits_plain_products(query, key):
        return attention_by_products(query, key, value, options["scaling"]).transpose(1, 2).contiguous(), None
    return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)


AttentionInterface.register(_ENCODER_ATTENTION, _encoder_attention)
AttentionMaskInterface.register(_ENCODER_ATTENTION, AttentionMaskInterface()["sdpa"])


def _saving_as(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Keep attention's inputs and output for the backward pass at their own precision, not as fp32 copies."""
    if dtype == torch.float32:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: (tensor.detach().to(dtype if tensor.ndim == 4 else tensor.dtype), tensor.dtype),
        lambda saved: saved[0].to(saved[1]),
    )


def frozen_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear map for many small calls with no gradient. oneDNN would lay the weight out anew at each."""
    dtype = compute_dtype(weight)
    weight, bias = weight.detach().to(dtype), None if bias is None else bias.detach().to(dtype)
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    if weight.device.type == "cpu" and is_native and _has_onednn():
        check_operators()
        laid_out = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        return lambda states: torch.ops.mkldnn._linear_pointwise(states.to(dtype), laid_out, bias, "none", [], "")
    return lambda states: F.linear(states.to(dtype), weight, bias)


class _FastLinear(torch.nn.Linear):
    """A linear layer that takes oneDNN's fp32 products on a CPU, where it needs no gradient."""

    def forward(self, states: Tensor) -> Tensor:
        rows = states.numel() // self.in_features
        is_plain = states.device.type == "cpu" and compute_dtype(states) == self.weight.dtype == torch.float32
        if torch.is_grad_enabled() or not (rows > 1 and is_plain and _has_onednn()):
            return F.linear(states, self.weight, self.bias)
        flat = states.reshape(rows, -1).contiguous()  # with strides, oneDNN falls back on a loop
        if rows > _FEW_ROWS:
            product = torch.ops.mkldnn._linear_pointwise(flat, self.weight, self.bias, "none", [], "")
        else:  # most of the time would go on laying the weight out, so the rows are laid out in its place
            product = torch.ops.mkldnn._linear_pointwise(self.weight, flat, None, "none", [], "").T
            product = product.contiguous() if self.bias is None else (product + self.bias).contiguous()
        return product.view(*states.shape[:-1], -1)


class _FusedLora(LoraLinear):
    """PEFT's layer, with the update scaled and added inside its product: two passes over the output fewer."""

    def forward(self, states: Tensor, *args: Any, **options: Any) -> Tensor:
        name, *others = self.active_adapters or [None]
        if args or options or others or self.merged or self.disable_adapters or name not in self.lora_A:
            return super().forward(states, *args, **options)
        down, up = self.lora_A[name], self.lora_B[name]
        # FSDP and DeepSpeed wrap or hook these two, and gather their weights only when they are called.
        is_plain = type(down) is torch.nn.Linear and not (down._forward_pre_hooks or down._forward_hooks)
        is_plain = is_plain and up.bias is None and name not in self.lora_variant
        if not (is_plain and compute_dtype(states) == compute_dtype(down.weight)):
            return super().forward(states)
        rows = states.flatten(0, -2)
        narrow = F.linear(self.lora_dropout[name](rows), down.weight)
        summed = torch.addmm(self.base_layer(rows), narrow, up.weight.T, alpha=self.scaling[name])
        return summed.view(*states.shape[:-1], -1)


def tune_linear_layers(model: torch.nn.Module) -> None:
    """Give a model's plain linear and LoRA layers a faster `forward`. No weight is copied or renamed."""
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and "lora_" not in name:
            module.__class__ = _FastLinear
        elif type(module) is LoraLinear and type(module.base_layer) in (torch.nn.Linear, _FastLinear):
            module.__class__ = _FusedLora


@cache
def _has_onednn() -> bool:
    return torch.cpu._is_avx2_supported() and torch.backends.mkldnn.is_available()


def check_operators() -> None:
    """Raise a `UserError` if PyTorch lacks the private oneDNN operators that the sampler uses."""
    gone = [name for name in _PRIVATE_OPERATORS if not hasattr(torch.ops.mkldnn, name)]
    if gone and torch.backends.mkldnn.is_available():
        raise UserError(
            f"torch {torch.__version__} lacks the operator mkldnn.{gone[0]}, which the sampler uses. "
            "Upgrade visp-trl, or install an earlier torch."
        )


def frozen_layers(layers: Sequence[torch.nn.Module]) -> Callable[[Tensor], Tensor]:
    """The outputs of several linear layers side by side, as one product unless LoRA has wrapped any."""
    plain = [layer for layer in layers if type(layer) is torch.nn.Linear]
    if len(plain) < len(layers):
        return lambda states: torch.cat([layer(states) for layer in layers], dim=-1)
    dtype = compute_dtype(plain[0].weight)
    return frozen_linear(
        torch.cat([layer.weight.to(dtype) for layer in plain]), torch.cat([layer.bias for layer in plain])
    )
