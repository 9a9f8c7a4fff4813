"""`share_prompts`: find the parts of a model that can share work, and patch them."""

import inspect
import logging
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from visp_trl.engine.batch import OUTER_INPUTS, OuterInputs
from visp_trl.engine.decoder import SharedDecoder
from visp_trl.engine.families import DECODERS, IMAGE_LAYOUTS, TWO_WAY_IMAGES, family
from visp_trl.engine.images import FEATURE_BYTES, SharedEncoder, trains
from visp_trl.engine.modules import MethodPatch, is_main_process
from visp_trl.models.kernels import tune_for_decoding

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_IS_GENERATING = ContextVar("is_generating", default=False)
_OTHER_MEDIA = ("pixel_values_videos", "input_features", "inputs_embeds")


def share_prompts(
    model: Model, *, image_cache_bytes: int = FEATURE_BYTES, share_dropout: bool = False, quiet: bool = False
) -> Model:
    """Make a Transformers model compute once what the rows of a batch start with: forward, backward and in `generate`.

    The outputs are the stock model's, up to rounding and apart from those at padding. The first batch is checked
    against it. The model is saved, copied, pickled and merged as before. An architecture that is not known to allow
    sharing is left as it is. One log line says what is shared, or why nothing is.

    Args:
        model: A language or vision-language model, alone or inside PEFT. It is changed in place.
        image_cache_bytes: Main memory for a frozen vision encoder's outputs, which are kept between calls.
        share_dropout: Share while dropout is on. Rows that start alike then draw one mask between them.
        quiet: Log that line at the level DEBUG.

    Returns:
        `model`.

    Example:
        >>> model = share_prompts(AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
        >>> model.generate(**prompts, do_sample=True, num_return_sequences=8)  # reads each prompt once
    """
    level = logging.DEBUG if quiet else logging.WARNING
    models: list[Any] = [module for module in model.modules() if hasattr(type(module), "base_model_prefix")]
    if any(hasattr(module, "shared_prompts") for module in models):
        return model
    decoder = next((module for module in models if family(module) in DECODERS and hasattr(module, "layers")), None)
    if decoder is None:
        if is_main_process():
            kind = models[0].config.get_text_config().model_type if models else type(model).__name__
            logger.log(level, "No prompt is shared: it is not known to be exact for `%s` models.", kind)
        return model

    outer = next((module for module in models if _is_multimodal(module, decoder)), None)
    shares_images = outer is not None and family(outer) in IMAGE_LAYOUTS
    decoder.shared_prompts = SharedDecoder(decoder, shares_images, share_dropout, level)
    if outer is not None:
        forward = _OuterForward(outer, decoder)
        if shares_images:
            _ImageFeatures(
                forward, SharedEncoder(outer, decoder, IMAGE_LAYOUTS[outer.config.model_type], image_cache_bytes)
            )
    for module in models:
        if hasattr(type(module), "generate") and module.get_output_embeddings() is not None:
            tune_for_decoding(module.get_output_embeddings())
            if shares_images:
                _Generate(module, "generate")
    return model


def shared_decoder(model: nn.Module) -> SharedDecoder | None:
    """The patch that `share_prompts` gave this model's decoder."""
    return next(
        (vars(module)["shared_prompts"] for module in model.modules() if "shared_prompts" in vars(module)), None
    )


def _is_multimodal(module: Any, decoder: nn.Module) -> bool:
    return module.config is not decoder.config and any(child is decoder for child in module.children())


class _OuterForward(MethodPatch):
    """Tells the decoder which tokens its embeddings stand for."""

    def __init__(self, outer: Any, decoder: nn.Module) -> None:
        super().__init__(outer, "forward")
        self.decoder = decoder

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **inputs)
        named = (
            inputs | dict(zip(inspect.signature(self.__wrapped__).parameters, args, strict=False)) if args else inputs
        )
        kind, ids, types = family(self.module), named.get("input_ids"), named.get("token_type_ids")
        is_two_way = types == 1 if kind in TWO_WAY_IMAGES and types is not None else None
        outer = _CallInputs(ids, named.get("attention_mask"), is_two_way, trusts_masks=kind in IMAGE_LAYOUTS)
        # Equal ids can stand for different images, whose gradients differ even if their features are equal.
        if torch.is_grad_enabled() and (
            _has_gradient(named.get("mm_encoder_outputs")) or trains(self.module, self.decoder)
        ):
            has_other_media = any(named.get(name) is not None for name in (*_OTHER_MEDIA, "mm_encoder_outputs"))
            if has_other_media or named.get("pixel_values") is not None or kind not in IMAGE_LAYOUTS:
                outer.ids, outer.unnumbered_ids = None, None if has_other_media else ids
        token = OUTER_INPUTS.set(outer)
        try:
            return self.__wrapped__(*args, **inputs)
        finally:
            OUTER_INPUTS.reset(token)


class _CallInputs(OuterInputs):
    unnumbered_ids: Tensor | None = None
    """The ids, while they wait for a number for each image."""


class _ImageFeatures(MethodPatch):
    """Shares images for `forward` and `generate`. Any other caller may want the encoder's further outputs."""

    def __init__(self, forward: _OuterForward, encoder: SharedEncoder) -> None:
        super().__init__(forward.module, "get_image_features")
        self.encoder = encoder

    def __call__(self, *args: Any, **options: Any) -> Any:
        outer = OUTER_INPUTS.get()
        if torch.compiler.is_compiling() or not (outer or _IS_GENERATING.get()):
            return self.__wrapped__(*args, **options)
        output, numbers = self.encoder(self.__wrapped__, *args, **options)
        if isinstance(outer, _CallInputs) and (ids := outer.unnumbered_ids) is not None and numbers is not None:
            is_image = ids == self.module.config.image_token_id
            if is_image.sum() == len(numbers):  # if not, the model will say so
                outer.ids = ids.masked_scatter(is_image, -1 - numbers.to(ids))
        return output


class _Generate(MethodPatch):
    def __call__(self, *args: Any, **options: Any) -> Any:
        token = _IS_GENERATING.set(True)
        try:
            return self.__wrapped__(*args, **options)
        finally:
            _IS_GENERATING.reset(token)


def _has_gradient(encoder_outputs: Any) -> bool:
    if not isinstance(encoder_outputs, dict):
        return encoder_outputs is not None and encoder_outputs.requires_grad
    return any(
        features.requires_grad for output in encoder_outputs.values() if output for features in output.pooler_output
    )
