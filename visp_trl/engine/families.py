"""The architectures on which sharing has been compared with the stock model. The tests run every name here."""

from typing import Literal

from torch import nn

DECODERS = frozenset(
    {
        *("llama", "smollm3", "mistral", "ministral", "mixtral", "phi", "phi3", "starcoder2"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text"),
        *("gemma", "gemma2", "gemma3_text", "granite", "granitemoe", "olmo", "olmo2", "olmo3", "olmoe"),
        *("cohere", "cohere2", "glm", "glm4", "exaone4", "gpt_oss", "qwen3_vl_moe_text"),
    }
)
"""Tokens meet only in causal attention, and positions are rotary, so a row may be moved along them."""

ImageLayout = Literal["rows", "images", "patches"]
"""What the first axis of `pixel_values` counts. A row holds its images' tiles, and then blank ones as padding."""

IMAGE_LAYOUTS: dict[str, ImageLayout] = {
    **dict.fromkeys(("idefics3", "smolvlm"), "rows"),
    **dict.fromkeys(("gemma3", "llava", "llava_next"), "images"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "patches"),
}
"""The vision-language models whose encoder reads each image by itself."""

STACKED_FEATURES = frozenset({"gemma3"})
"""They take their images' features as one tensor, where the others take a list."""

TWO_WAY_IMAGES = frozenset({"gemma3"})
"""An image's tokens attend to all of that image, and `token_type_ids` marks them."""


def family(module: nn.Module) -> str | None:
    """The model type of one of Transformers' own models. Code from elsewhere may use such a name and differ."""
    # FSDP puts a class of its own in front.
    maker = next(cls for cls in type(module).__mro__ if not cls.__module__.startswith("torch.distributed"))
    is_stock = maker.__module__.startswith("transformers.models.") and hasattr(module, "base_model_prefix")
    return getattr(module.config, "model_type", None) if is_stock else None
