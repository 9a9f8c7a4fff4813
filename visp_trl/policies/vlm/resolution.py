"""`--max_image_tokens`, as settings of a stock image processor, which saves them."""

import math
from typing import Any

from visp_trl.errors import UserError
from visp_trl.policies.processor import DEFAULT_IMAGE_TOKENS

_MOST_TILES_ACROSS = 4  # no SmolVLM was trained on more


def limit_image_tokens(processor: Any, tokens: int) -> None:
    """Set the resolution at which `processor` gives an image at most so many tokens, or refuse if it has only one."""
    images = processor.image_processor
    if hasattr(images, "do_image_splitting"):
        _limit_tiles(images, tokens, processor.image_seq_len)
    elif hasattr(images, "merge_size"):
        _limit_pixels(images, tokens)
    elif tokens not in (DEFAULT_IMAGE_TOKENS, getattr(processor, "image_seq_length", None)):
        raise UserError(
            "This model reads every picture at a resolution of its own. Drop --max_image_tokens, or choose a SmolVLM "
            "or a Qwen-VL."
        )
    elif hasattr(images, "do_pan_and_scan"):  # it crops only when a call asks, which a saved model could not keep
        images.do_pan_and_scan = False


def _limit_tiles(images: Any, tokens: int, tokens_per_tile: int) -> None:
    """A grid of tiles comes with one more of the whole image."""
    if not (tiles := tokens // tokens_per_tile):
        raise UserError(f"--max_image_tokens is {tokens}, and one tile takes {tokens_per_tile}. Raise it.")
    across = 1 if tokens == DEFAULT_IMAGE_TOKENS else min(math.isqrt(tiles - 1), _MOST_TILES_ACROSS)
    images.do_image_splitting = across > 1
    if across > 1:
        images.size["longest_edge"] = across * images.max_image_size["longest_edge"]


def _limit_pixels(images: Any, tokens: int) -> None:
    size, most = images.size, tokens * (images.patch_size * images.merge_size) ** 2
    size["shortest_edge"] = min(size["shortest_edge"], most)
    # Only the default gives way to a lower limit that the model was saved with.
    size["longest_edge"] = min(size["longest_edge"], most) if tokens == DEFAULT_IMAGE_TOKENS else most
