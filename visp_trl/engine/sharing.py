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
from visp_trl.engine.images import FEATURE_BYTES, Features, SharedEncoder, features_by_image, trains
from visp_trl.engine.modules import MethodPatch, is_main_process
from visp_trl.models.kernels import tune_linear_layers
from visp_trl.scopes import set_to

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

_WANTS_FEATURES_ONLY = ContextVar("wants_features_only", default=False)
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
    if shared_decoder(model):
        tune_linear_layers(model)  # it may have been given adapters since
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
        _OuterForward(outer, decoder)
        if shares_images:
            _ImageFeatures(
                outer, SharedEncoder(outer, decoder, IMAGE_LAYOUTS[outer.config.model_type], image_cache_bytes)
            )
    for module in models:
        if shares_images and hasattr(type(module), "generate"):
            _Generate(module, "generate")
    tune_linear_layers(model)
    return model


def shared_decoder(model: nn.Module) -> SharedDecoder | None:
    """The patch that `share_prompts` gave this model's decoder."""
    return next(
        (vars(module)["shared_prompts"] for module in model.modules() if "shared_prompts" in vars(module)), None
    )


def encode_images(model: Any, inputs: dict[str, Tensor]) -> list[Features]:
    """Each image's features, from a vision-language model's encoder or from its memory of them."""
    with set_to(_WANTS_FEATURES_ONLY, True):
        return features_by_image(model.get_image_features(**inputs, return_dict=True))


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
        outer = OuterInputs(ids, named.get("attention_mask"), is_two_way, trusts_masks=kind in IMAGE_LAYOUTS)
        encoded = named.get("mm_encoder_outputs")
        has_media = encoded is not None or named.get("pixel_values") is not None or kind not in IMAGE_LAYOUTS
        has_other_media = any(named.get(name) is not None for name in _OTHER_MEDIA)
        # Equal ids can stand for different images, whose gradients differ even if their features are equal.
        if torch.is_grad_enabled() and (has_media or has_other_media) and self._media_have_gradients(named):
            outer.ids, outer.unnumbered_ids = None, None if has_other_media else ids
            if isinstance(encoded, dict) and list(encoded) == ["image"]:
                outer.number_images(encoded["image"], self.module.config.image_token_id)
        with set_to(OUTER_INPUTS, outer):
            return self.__wrapped__(*args, **inputs)

    def _media_have_gradients(self, named: dict[str, Any]) -> bool:
        if any(getattr(named.get(name), "requires_grad", False) for name in ("pixel_values", *_OTHER_MEDIA)):
            return True
        if (encoded := named.get("mm_encoder_outputs")) is None:
            return trains(self.module, self.decoder)
        if isinstance(encoded, Tensor):
            return encoded.requires_grad
        return any(image.requires_grad for output in encoded.values() if output for image in output.pooler_output)


class _ImageFeatures(MethodPatch):
    """Shares images for `forward` and `generate`. Any other caller may want the encoder's further outputs."""

    def __init__(self, outer: nn.Module, encoder: SharedEncoder) -> None:
        super().__init__(outer, "get_image_features")
        self.encoder = encoder

    def __call__(self, *args: Any, **options: Any) -> Any:
        outer = OUTER_INPUTS.get()
        if torch.compiler.is_compiling() or not (outer or _WANTS_FEATURES_ONLY.get()):
            return self.__wrapped__(*args, **options)
        features = self.encoder(self.__wrapped__, *args, **options)
        if outer:
            outer.number_images(features, self.module.config.image_token_id)
        return features


class _Generate(MethodPatch):
    def __call__(self, *args: Any, **options: Any) -> Any:
        with set_to(_WANTS_FEATURES_ONLY, True):
            return self.__wrapped__(*args, **options)
