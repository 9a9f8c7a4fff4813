"""TRL's trainers on models that share prompts. Everything here that TRL keeps private is in this file alone."""

import copy
import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import trl
from torch import Tensor, nn
from trl.trainer import utils as trl_utils
from trl.trainer.dpo_trainer import DataCollatorForVisionPreference

from visp_trl.engine.batch import gather
from visp_trl.engine.families import IMAGE_LAYOUTS, family
from visp_trl.engine.images import SharedImageProcessor
from visp_trl.engine.modules import MethodPatch, has_noise
from visp_trl.engine.sharing import share_prompts, shared_decoder
from visp_trl.errors import UserError

TRL_VERSIONS = ("1.21",)
"""Those that the tests have run on. setup.cfg allows no others."""

# These add up a term for each row, with a divisor that is the same for all of a step's micro-batches.
_LOSSES_BY_ROW = {"dapo", "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"}
_ROW = "row_in_generation"
_NO_LABEL = -100
_TILE_VALUES, _LEAST_TILE = 2**18, 512  # so that a tile of logits stays in a CPU's cache

if ".".join(trl.__version__.split(".")[:2]) not in TRL_VERSIONS:
    raise UserError(
        f"visp-trl's trainers rely on the inside of TRL {' or '.join(TRL_VERSIONS)}, and TRL {trl.__version__} is "
        f"installed. Run `pip install 'trl=={TRL_VERSIONS[-1]}.*'`, or import the trainer from trl."
    )


class _Sharing:
    """Patches the policy and the reference, once TRL has built them."""

    model: Any
    ref_model: Any
    args: Any
    processing_class: Any
    _image_processor: SharedImageProcessor | None = None
    _is_sharing = _is_reference_given = False

    def _share(self) -> None:
        if self._is_sharing:
            return
        self._is_sharing = True
        parallelism = self.accelerator.parallelism_config  # type: ignore[attr-defined]
        if parallelism and (parallelism.cp_enabled or parallelism.sp_enabled):  # a process has only a part of each row
            return
        for model in filter(None, (self.model, self.ref_model)):
            share_prompts(model, quiet=model is not self.model)
            score_labels_only(model)
        if self.ref_model is not None and not (self.args.sync_ref_model or self._is_reference_given):
            self.ref_model.requires_grad_(False)  # so that its images are remembered
        layouts = [IMAGE_LAYOUTS[kind] for kind in map(family, self.model.modules()) if kind in IMAGE_LAYOUTS]
        if layouts and hasattr(self.processing_class, "image_processor"):
            self._image_processor = SharedImageProcessor(self.processing_class.image_processor, layouts[0])

    def _sharing_processor(self, processor: Any) -> Any:
        """A copy, since the original is the user's and is saved with each checkpoint."""
        if self._image_processor is None or processor.image_processor is not self._image_processor.stock:
            return processor
        processor = copy.copy(processor)
        processor.image_processor = self._image_processor
        return processor


class _Online(_Sharing):
    """What GRPO and RLOO have in common: images are preprocessed once, and a prompt's rows stay together."""

    _buffered_inputs: Any
    _step: int
    _generation: dict[str, Any] | None = None

    def _loss_is_by_row(self) -> bool:
        """Whether the step's loss is the same however its rows are dealt to its micro-batches."""
        raise NotImplementedError

    @contextmanager
    def _preprocessing_once(self) -> Iterator[None]:
        stock, self.processing_class = self.processing_class, self._sharing_processor(self.processing_class)
        try:
            yield
        finally:
            self.processing_class = stock

    def _tokenize_prompts(self, *args: Any, **options: Any) -> Any:
        with self._preprocessing_once():
            return super()._tokenize_prompts(*args, **options)  # type: ignore[misc]

    def _get_image_inputs(self, *args: Any, **options: Any) -> Any:
        with self._preprocessing_once():
            return super()._get_image_inputs(*args, **options)  # type: ignore[misc]

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        generation = super()._generate_and_score_completions(inputs)  # type: ignore[misc]
        if self.model.training and self._may_regroup():
            self._generation = generation
            return generation | {_ROW: torch.arange(len(generation["completion_ids"]))}
        return generation

    def _prepare_inputs(self, generation_batch: Any) -> Any:
        inputs = super()._prepare_inputs(generation_batch)  # type: ignore[misc]
        generation, self._generation = self._generation, None
        if generation is None or _ROW not in inputs:
            return inputs
        # Optimizer steps begin at multiples of this many micro-batches, even after an epoch's short last step.
        span = math.gcd(self.args.steps_per_generation, self.args.gradient_accumulation_steps)
        dealt = torch.stack([batch[_ROW] for batch in self._buffered_inputs])
        regrouped = dealt.view(-1, span * dealt.shape[1]).sort(dim=1).values.view_as(dealt)
        self._buffered_inputs = [
            _trimmed(trl_utils.permute_sequence_dict(generation, rows), self.args) for rows in regrouped
        ]
        return self._buffered_inputs[self._step % self.args.steps_per_generation]

    def _may_regroup(self) -> bool:
        """TRL deals a prompt's rows out over the micro-batches, where each would read the prompt again."""
        decoder = shared_decoder(self.model)
        if decoder is None or decoder.has_failed or has_noise([self.model]) or self.aux_loss_enabled:  # type: ignore[attr-defined]
            return False
        # A subclass may have changed the loss, or what a micro-batch holds.
        ours = next(cls for cls in type(self).__mro__ if cls.__module__ == __name__)
        methods = ("compute_loss", "_compute_loss", "_prepare_inputs", "_generate_and_score_completions")
        is_changed = any(name in vars(self) or getattr(type(self), name) is not getattr(ours, name) for name in methods)
        return self._loss_is_by_row() and not is_changed


class GRPOTrainer(_Online, trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with each prompt and image read once for all its completions. It has the same arguments."""

    @functools.wraps(trl.GRPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._share()

    def _loss_is_by_row(self) -> bool:
        return self.loss_type in _LOSSES_BY_ROW and self.top_entropy_quantile >= 1 and not self._entropy_bonus_enabled


class RLOOTrainer(_Online, trl.RLOOTrainer):
    """`trl.RLOOTrainer`, with each prompt and image read once for all its completions. It has the same arguments."""

    @functools.wraps(trl.RLOOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._share()

    def _loss_is_by_row(self) -> bool:
        return True


class DPOTrainer(_Sharing, trl.DPOTrainer):
    """`trl.DPOTrainer`, with each prompt and image read once for both sides of a pair. It takes the same arguments."""

    @functools.wraps(trl.DPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        self._is_reference_given = (args[1] if len(args) > 1 else options.get("ref_model")) is not None
        super().__init__(*args, **options)
        self._share()

    def _share(self) -> None:
        super()._share()
        if type(collator := self.data_collator) is DataCollatorForVisionPreference:  # type: ignore[has-type]
            self.data_collator = copy.copy(collator)
            self.data_collator.processor = self._sharing_processor(collator.processor)

    def _precompute_ref_logps(self, *args: Any, **options: Any) -> Any:
        self._share()  # the constructor calls this
        return super()._precompute_ref_logps(*args, **options)


def score_labels_only(model: nn.Module) -> None:
    """Keep TRL's head off the positions that have no label. It sees to that itself on a GPU, but not on a CPU."""
    for module in model.modules():
        if (
            hasattr(type(module), "generate")
            and hasattr(type(module), "base_model_prefix")
            and "forward" in vars(module)
        ):
            _LabelsOnly(module, "forward")
            return


class _LabelsOnly(MethodPatch):
    def __call__(self, *args: Any, **inputs: Any) -> Any:
        labels: Any = inputs.get("labels")
        is_usual = inputs.get("fused_lm_head") and labels is not None and inputs.get("shift_labels") is None
        if not is_usual or labels.device.type != "cpu" or not (is_scored := labels[:, 1:] != _NO_LABEL).any():
            return self.__wrapped__(*args, **inputs)
        rows, columns = is_scored.nonzero(as_tuple=True)

        def keep_scored(_: nn.Module, __: Any, output: Any) -> None:
            states = output.last_hidden_state
            output.last_hidden_state = gather(states.flatten(0, 1), rows * states.shape[1] + columns)[None]

        aligned = {"shift_labels": labels} | {name: inputs.get(name) for name in ("support_ids", "score_ids")}
        inputs |= {name: ids[rows, columns + 1][None] for name, ids in aligned.items() if ids is not None}
        small_tiles = mock.patch.object(
            trl_utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", _TILE_VALUES // len(rows) + _LEAST_TILE
        )
        with self.module.base_model.register_forward_hook(keep_scored), small_tiles:
            output = self.__wrapped__(*args, **inputs)
        for name, value in list(output.items()):
            if value.ndim > 1:
                output[name] = value.new_zeros(*is_scored.shape, *value.shape[2:]).index_put((rows, columns), value[0])
        return output


def _trimmed(batch: dict[str, Any], args: Any) -> dict[str, Any]:
    """Without the columns after the micro-batch's longest completion, as TRL has it."""
    used, multiple = batch["completion_mask"].any(dim=0).nonzero(), args.pad_to_multiple_of or 1
    length = math.ceil((int(used[-1]) + 1 if len(used) else 1) / multiple) * multiple
    return {
        name: value[:, :length]
        if isinstance(value, Tensor) and value.ndim > 1 and not name.startswith("prompt_")
        else value
        for name, value in batch.items()
    }
