"""A decoder's `forward` that computes each common start of its rows once."""

import inspect
import logging
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from visp_trl.engine.attention import LAYOUT, Branches, route_attention
from visp_trl.engine.batch import DEEP_PLACES, Batch, gather, padding_mask
from visp_trl.engine.decoding import share_cache, shared_part
from visp_trl.engine.modules import MethodPatch, has_adapters_by_row, has_noise, is_main_process, is_sharded
from visp_trl.engine.prefixes import Packing

logger = logging.getLogger(__name__)

_KNOWN_TENSORS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "num_items_in_batch", DEEP_PLACES}
# Vision-language models pass on whatever they were given.
_UNREAD_TENSORS = {"labels", "shift_labels", "token_type_ids", "mm_token_type_ids", "logits_to_keep"}
_LEAST_SAVING = 1.03
# Of the mean relative error of a token's last state. A wrong mask or position gives tenths.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 3e-3, 8e-2


class SharedDecoder(MethodPatch):
    """Runs the stock `forward` on a packed row, and spreads its outputs over the batch's rows."""

    def __init__(self, decoder: Any, shares_images: bool, shares_dropout: bool, log_level: int) -> None:
        super().__init__(decoder, "forward")
        route_attention(decoder)
        self.shares_images, self.shares_dropout, self.log_level = shares_images, shares_dropout, log_level
        self.is_checked = self.has_failed = False
        self.told: set[str] = set()

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **inputs)
        if args:
            inputs |= zip(inspect.signature(self.__wrapped__).parameters, args, strict=False)
        if "past_key_values" in inputs:
            inputs["cache"] = inputs.pop("past_key_values")
        tokens = inputs.get("input_ids") if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        cache: Any = inputs.get("cache")
        if self.has_failed or tokens is None:
            return self.__wrapped__(**inputs)
        if type(cache) is DynamicCache and cache.get_seq_length():
            return self._step(inputs, tokens.shape[1])
        if len(tokens) == 1 or tokens.shape[1] == 1:
            return self.__wrapped__(**inputs)
        if obstacle := self.obstacle(inputs):
            self._tell(obstacle, f"No prompt is shared in {type(self.module).__name__}: {obstacle}.")
            return self.__wrapped__(**inputs)
        return self._start(inputs)

    def obstacle(self, inputs: dict[str, Any]) -> str | None:
        """Why such a call must run as it is, whatever its rows hold."""
        config, cache, mask = self.module.config, inputs.get("cache"), padding_mask(inputs)

        def option(name: str, default: Any = None) -> Any:
            return getattr(config, name, default) if inputs.get(name) is None else inputs[name]

        if not self.shares_dropout and has_noise([self.module]):
            return "dropout is on, and each row must draw its own. Pass disable_dropout=True, or lora_dropout=0"
        if has_adapters_by_row([self.module]):
            return "each row has its own adapter, or its own start for one"
        if option("output_attentions") or not option("return_dict", True):
            return "the call asks for attention weights, or for a tuple"
        if option("use_bidirectional_attention") or not option("is_causal", True):
            return "its attention is not causal"
        if not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
            return "the call brings an attention mask of its own making"
        if cache is not None and (type(cache) is not DynamicCache or cache.offloading or self._recomputes):
            return f"it is given a {type(cache).__name__} that cannot be filled from shared rows"
        unknown = (
            {name for name, value in inputs.items() if isinstance(value, Tensor)} - _KNOWN_TENSORS - _UNREAD_TENSORS
        )
        return f"the call has `{min(unknown)}`" if unknown else None

    @property
    def _recomputes(self) -> bool:
        return bool(self.module.training and self.module.is_activation_checkpointing and torch.is_grad_enabled())

    def _start(self, inputs: dict[str, Any]) -> Any:
        cache, uses_cache = inputs.get("cache"), inputs.get("use_cache")
        if cache is None and (self.module.config.use_cache if uses_cache is None else uses_cache):
            cache = None if self._recomputes else DynamicCache(config=self.module.config)
        batch = Batch(self.module, inputs, may_move_rows=cache is None)
        packing = batch.packing()
        is_due = not self.is_checked and not (self.shares_dropout and has_noise([self.module]))
        # Sharded weights are gathered by all processes together, so all make the check's pass at their first call.
        in_step = is_due and is_sharded(self.module)
        if packing is None or (batch.shape.numel() < _LEAST_SAVING * len(packing.sources) and not in_step):
            self._tell("unlike", "No prompt is shared in this batch: its rows do not start alike.")
            output = self.__wrapped__(**inputs | {"input_ids": None, "inputs_embeds": batch.embeddings})
            if in_step:
                self._stock_states(batch, [0])
            return output

        layout = Branches(packing, batch.is_two_way, batch.embeddings.device)
        filling = None if cache is None else _CacheFilling(layout, packing, cache)
        output = self.__wrapped__(**batch.packed(packing), **{LAYOUT: filling or layout})
        output = _spread(output, packing, cache)
        if is_due and not self._agrees(batch, packing, output.last_hidden_state, in_step):
            if cache is not None:
                cache.reset()
            return self.__wrapped__(**inputs)
        if filling:
            filling.finish()
        return output

    def _step(self, inputs: dict[str, Any], tokens: int) -> Any:
        shared, mask = shared_part(inputs["cache"]), padding_mask(inputs)
        is_simple = mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)
        is_simple &= tokens == 1 and not (torch.is_grad_enabled() or inputs.get("output_attentions"))
        if not (shared and shared.pays and is_simple):
            return self.__wrapped__(**inputs)
        with shared.step(inputs["cache"], mask) as layout:
            return self.__wrapped__(**inputs, **{LAYOUT: layout})

    @torch.no_grad()
    def _stock_states(self, batch: Batch, rows: list[int]) -> Tensor:
        self.is_checked = True
        states = self.__wrapped__(**batch.rows(rows)).last_hidden_state
        torch.clear_autocast_cache()  # its copies of the weights would have no gradient
        return states

    def _agrees(self, batch: Batch, packing: Packing, states: Tensor, must_agree: bool) -> bool:
        """Compare with the stock model: the row that borrows most, and the one that reaches the last position."""
        farthest = int(batch.given_positions.reshape(-1, *batch.shape).amax((0, 2)).argmax())
        rows = sorted({max(packing.branches, key=lambda branch: branch.borrowed).row, farthest})
        is_real = batch.is_real[rows].to(states.device)
        found, expected = states.detach()[rows][is_real].float(), self._stock_states(batch, rows)[is_real].float()
        error = float(((found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-12)).mean())
        is_fp32 = all(weight.dtype == torch.float32 for weight in self.module.parameters())
        is_fp32 &= not torch.is_autocast_enabled(states.device.type)
        name = type(self.module).__name__
        if not error <= (_TOLERANCE if is_fp32 else _LOW_PRECISION_TOLERANCE):  # or is NaN
            problem = f"with shared prompts, the first batch differs from the stock {name}'s by {error:.1e}"
            if must_agree:
                raise RuntimeError(f"Use TRL's own trainer for this model: {problem}.")
            logger.warning("No prompt is shared: %s.", problem)
            self.has_failed = True
            return False
        tokens, computed = batch.shape.numel(), len(packing.sources)
        self._tell(
            "shared",
            f"Sharing prompts in all layers of {name}{', and each image in its encoder' * self.shares_images}: "
            f"the first batch computes {computed:,} of its {tokens:,} tokens ({tokens / computed:.1f}× fewer), "
            f"and is within {error:.0e} of the stock model.",
        )
        return True

    def _tell(self, about: str, line: str) -> None:
        """Each thing is said once, and a batch with nothing in common is news only at the start."""
        if about not in self.told and not (about == "unlike" and self.told) and is_main_process():
            logger.log(self.log_level, line)
        self.told.add(about)


class _CacheFilling:
    """The layout of a packed batch that also writes each distinct row's keys and values to a cache."""

    def __init__(self, layout: Branches, packing: Packing, cache: DynamicCache) -> None:
        self.layout, self.cache = layout, cache
        distinct, self.owners = torch.from_numpy(packing.places).unique(dim=0, return_inverse=True)
        self.places = distinct.to(layout.key_places.device)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        by_row = (gather(states[0].transpose(0, 1), self.places).transpose(1, 2) for states in (key, value))
        self.cache.update(*by_row, module.layer_idx)
        return self.layout.attend(module, query, key, value, mask, **options)

    def finish(self) -> None:
        if len(self.places) < len(self.owners):
            share_cache(self.cache)
        self.cache.reorder_cache(self.owners.to(self.places.device))


def _spread(output: Any, packing: Packing, cache: DynamicCache | None) -> Any:
    """The output for the packed row, as that for the batch."""
    places = torch.from_numpy(packing.places).to(output.last_hidden_state.device)
    spread = {"last_hidden_state": gather(output.last_hidden_state[0], places), "cache": cache}
    if output.hidden_states is not None:
        spread["hidden_states"] = tuple(
            None if states is None else gather(states[0], places) for states in output.hidden_states
        )
    if getattr(output, "router_logits", None) is not None:
        spread["router_logits"] = tuple(gather(logits, places.flatten()) for logits in output.router_logits)
    return type(output)(**{**output, **spread})
