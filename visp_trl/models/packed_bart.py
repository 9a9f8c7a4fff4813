"""BART's own modules, run without padding and with a prompt's keys and values shared by all its comments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from visp_trl.models.distribution import Targets, projected_logprobs
from visp_trl.models.packing import PackedAttention, run_layer, unpack
from visp_trl.models.seq2seq import Memory, Scored, Seq2Seq, Stepper
from visp_trl.runtime import compute_dtype


class PackedBart(Seq2Seq):
    @staticmethod
    def supports(model: Any) -> bool:
        config = model.config
        plain_head = type(model.get_output_embeddings()) is torch.nn.Linear  # LoRA may have wrapped it
        return config.model_type == "bart" and plain_head and not (config.encoder_layerdrop or config.decoder_layerdrop)

    def encode(self, embeddings: Tensor, mask: Tensor) -> Memory:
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
        own = PackedAttention(lengths, lengths, real.device, causal=True)
        cross = PackedAttention(real.sum((1, 2)).tolist(), memory.mask.sum(1).tolist(), real.device)
        prompt = _cast(memory.states[memory.mask])
        states = _add_positions(decoder, decoder.embed_tokens(inputs[real]), real.nonzero()[:, -1])
        for layer in decoder.layers:
            states = run_layer(_decoder_layer, layer, states, prompt, own, cross)

        weight, bias = _cast(self.model.lm_head.weight), self.model.final_logits_bias[0]
        scored = []
        for group, selection in zip(groups, selections, strict=True):
            chosen = states[selection[real]]
            logprobs = projected_logprobs(chosen, weight, bias, group.packed())
            scored.append(Scored(unpack(logprobs, group.mask), unpack(chosen, group.mask)))
        return scored


class _Stepper:
    def __init__(self, model: Any, memory: Memory) -> None:
        self.model, self.decoder = model, model.get_decoder()
        prompt = _cast(memory.states[memory.mask])
        self.prompt = [
            (layer.encoder_attn.k_proj(prompt), layer.encoder_attn.v_proj(prompt)) for layer in self.decoder.layers
        ]
        self.prompt_lengths = memory.mask.sum(1).tolist()
        self.weight, self.bias = _cast(model.lm_head.weight), _cast(model.final_logits_bias[0])
        self.position = 0
        self.owners = torch.arange(len(memory.mask), device=prompt.device)
        # One (rows, tokens, 2, heads, head width) tensor of keys and values for each layer.
        heads = model.config.decoder_attention_heads
        self.history = [prompt.new_empty(len(self.owners), 0, 2, heads, prompt.shape[1] // heads) for _ in self.prompt]
        self.select(self.owners)

    def select(self, rows: Tensor) -> None:
        self.owners = self.owners[rows]
        self.history = [history[rows] for history in self.history]
        counts = self.owners.bincount(minlength=len(self.prompt_lengths)).tolist()
        self.cross = PackedAttention(counts, self.prompt_lengths, rows.device)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states = _add_positions(self.decoder, self.decoder.embed_tokens(tokens), torch.full_like(tokens, self.position))
        self.position += 1
        for index, layer in enumerate(self.decoder.layers):
            own, source = layer.self_attn, _cast(states)
            new = torch.stack([own.k_proj(source), own.v_proj(source)], dim=1).unflatten(-1, (own.num_heads, -1))
            self.history[index] = torch.cat([self.history[index], new[:, None]], dim=1)
            keys, values = self.history[index].permute(2, 0, 3, 1, 4)
            query = own.q_proj(source).unflatten(-1, (own.num_heads, 1, -1))
            attended = own.out_proj(F.scaled_dot_product_attention(query, keys, values).flatten(1))
            states = _add(layer, layer.self_attn_layer_norm, states, attended)
            attended = _attend(layer.encoder_attn, states, *self.prompt[index], self.cross)
            states = _feed_forward(layer, _add(layer, layer.encoder_attn_layer_norm, states, attended))
        return F.linear(states, self.weight, self.bias), states


def _cast(tensor: Tensor) -> Tensor:
    """Cast once for several products; autocast would cast, and keep a copy, for each."""
    return tensor.to(compute_dtype(tensor))


def _dropout(states: Tensor, rate: float, module: Any) -> Tensor:
    return F.dropout(states, rate, module.training)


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
    own, source = layer.self_attn, _cast(states)
    attended = _attend(own, source, own.k_proj(source), own.v_proj(source), attention)
    return _add(layer, layer.self_attn_layer_norm, states, attended)


def _feed_forward(layer: Any, states: Tensor) -> Tensor:
    inner = _dropout(layer.activation_fn(layer.fc1(states)), layer.activation_dropout, layer)
    return _add(layer, layer.final_layer_norm, states, layer.fc2(inner))


def _encoder_layer(layer: Any, states: Tensor, attention: PackedAttention) -> Tensor:
    return _feed_forward(layer, _self_attention(layer, states, attention))


def _decoder_layer(layer: Any, states: Tensor, prompt: Tensor, own: PackedAttention, cross: PackedAttention) -> Tensor:
    states = _self_attention(layer, states, own)
    module = layer.encoder_attn
    attended = _attend(module, states, module.k_proj(prompt), module.v_proj(prompt), cross)
    return _feed_forward(layer, _add(layer, layer.encoder_attn_layer_norm, states, attended))
