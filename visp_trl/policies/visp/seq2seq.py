"""Run any Transformers encoder-decoder through its public forward, on padded batches."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.modeling_outputs import BaseModelOutput

from visp_trl.policies.distribution import Targets, token_logprobs
from visp_trl.policies.interface import Scored, Step, Stepper
from visp_trl.policies.packing import unpack


class Memory(NamedTuple):
    """The text encoder's output: `states` (prompts, tokens, width) and a boolean `mask` (prompts, tokens)."""

    states: Tensor
    mask: Tensor


class Seq2Seq:
    """Encodes, scores and steps with an encoder-decoder. `prefix` is the tokens that open every completion."""

    def __init__(self, model: Any, prefix: Sequence[int]) -> None:
        self.model, self.prefix = model, prefix

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_encoder().get_input_embeddings()(ids)

    def encode(self, embeddings: Tensor, mask: Tensor, ids: Tensor) -> Memory:
        """Run the encoder, with `embeddings` in place of the rows that `ids` look up.

        Given `inputs_embeds`, some encoders skip their scale, or take padding for text when they count positions.
        """
        encoder = self.model.get_encoder()
        with encoder.get_input_embeddings().register_forward_hook(lambda *_: embeddings):
            return Memory(encoder(input_ids=ids, attention_mask=mask.long())[0], mask)

    def start(self, memory: Memory) -> tuple[Stepper, Step]:
        stepper = self.stepper(memory)
        for token in self.prefix:
            step = stepper.step(memory.mask.new_full((len(memory.mask),), token, dtype=torch.long))
        return stepper, step

    def stepper(self, memory: Memory) -> Stepper:
        return _Stepper(self.model, memory)

    def score(self, memory: Memory, groups: Sequence[Targets]) -> list[Scored]:
        """Teacher-force every group of completions in one pass of the decoder."""
        inputs, _, selections = self.decoder_inputs(groups)
        repeated = Memory(*(tensor.repeat_interleave(inputs.shape[1], 0) for tensor in memory))
        outputs = _decode(self.model, repeated, inputs.flatten(0, 1), use_cache=False)
        scored = []
        for group, selection in zip(groups, selections, strict=True):
            chosen = selection.flatten(0, 1)
            logits = partial(outputs.logits.__getitem__, chosen)
            logprobs = token_logprobs(logits(), group.packed())
            states = outputs.decoder_hidden_states[-1][chosen]
            scored.append(Scored(unpack(logprobs, group.mask), unpack(states, group.mask), logits))
        return scored

    def decoder_inputs(self, groups: Sequence[Targets]) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The groups side by side behind the prefix; which inputs are real; and which predict each group's tokens."""
        width = max(group.ids.shape[-1] for group in groups)
        ids = torch.cat([F.pad(group.ids * group.mask, (0, width - group.ids.shape[-1])) for group in groups], dim=1)
        mask = torch.cat([F.pad(group.mask, (0, width - group.mask.shape[-1])) for group in groups], dim=1)
        inputs = torch.cat([ids.new_tensor(self.prefix).expand(*ids.shape[:2], -1), ids[..., :-1]], dim=-1)
        forced = len(self.prefix) - 1
        owners = torch.cat([ids.new_full((group.ids.shape[1], 1), index) for index, group in enumerate(groups)])
        selections = [F.pad(mask & (owners == index), (forced, 0)) for index in range(len(groups))]
        return inputs, F.pad(mask, (forced, 0), value=True), selections


class _Stepper:
    def __init__(self, model: Any, memory: Memory) -> None:
        self.model, self.memory = model, memory
        self.cache: Any = None
        # Transformers is renaming this argument and its output.
        self.cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def step(self, tokens: Tensor) -> Step:
        was_training = self.model.training
        self.model.eval()  # in training mode, gradient checkpointing would turn the cache off
        outputs = _decode(self.model, self.memory, tokens[:, None], use_cache=True, **{self.cache_name: self.cache})
        self.model.train(was_training)
        self.cache = getattr(outputs, self.cache_name)
        return Step(outputs.logits[:, -1], outputs.decoder_hidden_states[-1][:, -1])

    def select(self, rows: Tensor) -> None:
        self.memory = Memory(self.memory.states[rows], self.memory.mask[rows])
        self.cache.reorder_cache(rows)


def _decode(model: Any, memory: Memory, ids: Tensor, **options: Any) -> Any:
    prompt = {"encoder_outputs": BaseModelOutput(memory.states), "attention_mask": memory.mask.long()}
    return model(**prompt, decoder_input_ids=ids, output_hidden_states=True, **options)
