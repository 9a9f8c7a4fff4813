"""Run BART's own modules without padding, with a prompt's keys and values shared by all its completions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from visp_trl.models import kernels
from visp_trl.policies.distribution import Targets, projected_logprobs
from visp_trl.policies.interface import Scored, Step, Stepper
from visp_trl.policies.packing import PackedAttention, run_layer, unpack
from visp_trl.policies.visp.seq2seq import Memory, Seq2Seq
from visp_trl.runtime import compute_dtype


class PackedBart(Seq2Seq):
    @staticmethod
    def supports(model: Any) -> bool:
        config = model.config
        plain_head = type(model.get_output_embeddings()) is torch.nn.Linear  # LoRA may have wrapped it
        return config.model_type == "bart" and plain_head and not (config.encoder_layerdrop or config.decoder_layerdrop)

    def embed(self, ids: Tensor) -> Tensor:
        table = self.model.get_input_embeddings()
        # A dense gradient is as large as the vocabulary. The tied head makes one anyway, and a sparse one joins it.
        is_tied = table.weight is self.model.lm_head.weight
        return F.embedding(ids, table.weight, table.padding_idx, sparse=is_tied) * table.embed_scale

    def encode(self, embeddings: Tensor, mask: Tensor, ids: Tensor) -> Memory:
        encoder = self.model.get_encoder()
        lengths = mask.sum(1).tolist()
        attention = PackedAttention(lengths, lengths, mask.device)
        states = _add_positions(encoder, embeddings[mask], mask.nonzero()[:, -1])
        for layer in encoder.layers:
            states = run_layer(_encoder_layer, layer, states, attention)
        return Memory(unpack(states, mask), mask)

    def stepper(self, memory: Memory) -> Stepper:
        return _Stepper(self.model, memory)

    def score(self, memory: Memory, groups: Sequence[Targets]) -> list[Scored]:
        decoder = self.model.get_decoder()
        inputs, real, selections = self.decoder_inputs(groups)
        lengths = real.sum(2).flatten().tolist()
        causal = PackedAttention(lengths, lengths, real.device, causal=True)
        cross = PackedAttention(real.sum((1, 2)).tolist(), memory.mask.sum(1).tolist(), real.device)
        prompt = _cast(memory.states[memory.mask])
        states = _add_positions(decoder, self.embed(inputs[real]), real.nonzero()[:, -1])
        for layer in decoder.layers:
            states = run_layer(_decoder_layer, layer, states, prompt, causal, cross)

        weight, bias = _cast(self.model.lm_head.weight), self.model.final_logits_bias[0]
        scored = []
        for group, selection in zip(groups, selections, strict=True):
            chosen = states[selection[real]]
            logprobs = projected_logprobs(chosen, weight, bias, group.packed())
            logits = partial(F.linear, chosen, weight, bias)
            scored.append(Scored(unpack(logprobs, group.mask), unpack(chosen, group.mask), logits))
        return scored


class _Stepper:
    def __init__(self, model: Any, memory: Memory) -> None:
        self.decoder = model.get_decoder()
        prompt = _cast(memory.states[memory.mask])
        self.layers = [_StepLayer(layer, prompt, len(memory.mask)) for layer in self.decoder.layers]
        self.head = kernels.frozen_linear(model.lm_head.weight, model.final_logits_bias[0])
        self.prompt_lengths = memory.mask.sum(1).tolist()
        self.position = 0
        self.owners = torch.arange(len(memory.mask), device=prompt.device)
        self.select(self.owners)

    def select(self, rows: Tensor) -> None:
        self.owners = self.owners[rows]
        for layer in self.layers:
            layer.history = layer.history.index_select(0, rows)
        counts = self.owners.bincount(minlength=len(self.prompt_lengths)).tolist()
        self.cross = PackedAttention(counts, self.prompt_lengths, rows.device)

    def step(self, tokens: Tensor) -> Step:
        states = _add_positions(self.decoder, self.decoder.embed_tokens(tokens), torch.full_like(tokens, self.position))
        self.position += 1
        for layer in self.layers:
            states = layer(states, self.cross)
        return Step(self.head(states), states)


class _StepLayer:
    """A decoder layer for one new token a row, with no dropout."""

    def __init__(self, layer: Any, prompt: Tensor, rows: int) -> None:
        self_attn, cross = layer.self_attn, layer.encoder_attn
        self.layer, self.heads = layer, self_attn.num_heads
        self.project = kernels.frozen_layers([self_attn.q_proj, self_attn.k_proj, self_attn.v_proj])
        singles = (self_attn.out_proj, cross.q_proj, cross.out_proj, layer.fc1, layer.fc2)
        self.self_out, self.cross_query, self.cross_out, self.fc1, self.fc2 = (
            kernels.frozen_layers([linear]) for linear in singles
        )
        self.prompt = cross.k_proj(prompt), cross.v_proj(prompt)
        # (rows, tokens, 2 for keys and values, heads, head width)
        self.history = prompt.new_empty(rows, 0, 2, self.heads, self_attn.head_dim)

    def __call__(self, states: Tensor, cross: PackedAttention) -> Tensor:
        layer = self.layer
        new = self.project(states).unflatten(-1, (3, self.heads, -1))
        self.history = torch.cat([self.history, new[:, None, 1:]], dim=1)
        keys, values = self.history.permute(2, 0, 3, 1, 4)
        attended = kernels.attention(new[:, 0, :, None], keys, values, None, 0.0)
        states = layer.self_attn_layer_norm(states + self.self_out(attended.flatten(1)))
        attended = cross(self.cross_query(states), *self.prompt, self.heads)
        states = layer.encoder_attn_layer_norm(states + self.cross_out(attended))
        return layer.final_layer_norm(states + self.fc2(layer.activation_fn(self.fc1(states))))


def _cast(tensor: Tensor) -> Tensor:
    """Cast once for several products; autocast would cast, and keep a copy, for each."""
    return tensor.to(compute_dtype(tensor))


def _dropout(states: Tensor, rate: float, module: Any) -> Tensor:
    return kernels.dropout(states, rate) if module.training and rate else states


def _add_positions(stack: Any, embeddings: Tensor, positions: Tensor) -> Tensor:
    table = stack.embed_positions
    states = stack.layernorm_embedding(embeddings + F.embedding(positions + table.offset, table.weight))
    return _dropout(states, stack.dropout, stack)


def _add(layer: Any, norm: Any, states: Tensor, update: Tensor) -> Tensor:
    return norm(states + _dropout(update, layer.dropout, layer))


def _attend(module: Any, states: Tensor, keys: Tensor, values: Tensor, attention: PackedAttention) -> Tensor:
    dropout = module.dropout if module.training else 0.0
    return module.out_proj(attention(module.q_proj(states), keys, values, module.num_heads, dropout))


def _self_attention(layer: Any, states: Tensor, attention: PackedAttention) -> Tensor:
    module, source = layer.self_attn, _cast(states)
    attended = _attend(module, source, module.k_proj(source), module.v_proj(source), attention)
    return _add(layer, layer.self_attn_layer_norm, states, attended)


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    def narrow(wide: Tensor) -> Tensor:
        return layer.fc2(_dropout(layer.activation_fn(wide), layer.activation_dropout, layer))

    # Without dropout the activation is cheap to compute again, and it is the layer's largest tensor.
    recompute = torch.is_grad_enabled() and not layer.activation_dropout
    wide = layer.fc1(states)
    update = checkpoint(narrow, wide, use_reentrant=False) if recompute else narrow(wide)
    return _add(layer, layer.final_layer_norm, states, update)


def _encoder_layer(layer: Any, states: Tensor, attention: PackedAttention) -> Tensor:
    return _feed_forward(layer, _self_attention(layer, states, attention))


def _decoder_layer(
    layer: Any, states: Tensor, prompt: Tensor, causal: PackedAttention, cross: PackedAttention
) -> Tensor:
    states = _self_attention(layer, states, causal)
    module = layer.encoder_attn
    attended = _attend(module, states, module.k_proj(prompt), module.v_proj(prompt), cross)
    return _feed_forward(layer, _add(layer, layer.encoder_attn_layer_norm, states, attended))
