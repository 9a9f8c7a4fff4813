"""`--max_image_tokens`, as settings of a stock image processor, which saves them; and what that leaves of an image."""

import math
from typing import Any

from PIL import Image
from transformers.image_processing_utils import select_best_resolution

from visp_trl.errors import UserError
from visp_trl.policies.interface import EncodedImage, ImageView
from visp_trl.policies.processor import DEFAULT_IMAGE_TOKENS

_MOST_TILES_ACROSS = 4  # no SmolVLM was trained on more


def limit_image_tokens(processor: Any, config: Any, tokens: int) -> None:
    """Set the resolution at which `processor` gives an image at most so many tokens, or refuse if it has only one."""
    images = processor.image_processor
    if hasattr(images, "do_image_splitting"):
        _limit_tiles(images, tokens, processor.image_seq_len)
    elif hasattr(images, "merge_size"):
        _limit_pixels(images, tokens)
    elif hasattr(images, "do_pan_and_scan"):
        _limit_crops(processor, tokens)
    elif hasattr(images, "image_grid_pinpoints"):
        _limit_grids(images, config, tokens)
    elif tokens not in (DEFAULT_IMAGE_TOKENS, fixed := _patches_across(config) ** 2):
        side = config.vision_config.image_size
        raise UserError(
            f"A {config.model_type} model has one resolution: it reads every image at {side}×{side} pixels, as "
            f"{fixed} tokens. Drop --max_image_tokens, or choose a LLaVA-NeXT, a SmolVLM, a Qwen-VL or a Gemma 3."
        )


def view_of(processor: Any, image: Image.Image, inputs: EncodedImage) -> ImageView:
    """What the stock processor has left of an image in `inputs`."""
    images, opening = processor.image_processor, inputs["opening"]
    if "pixel_values" not in inputs:  # a description
        return ImageView(*image.size)
    tokens, pixels = int((opening == processor.image_token_ids[0]).sum()), inputs["pixel_values"]
    if "image_grid_thw" in inputs:
        _, down, across = inputs["image_grid_thw"][0].tolist()
        return ImageView(across * images.patch_size, down * images.patch_size, 1, tokens)
    # Tiles come with one more of the whole image.
    (height, width), tiles = pixels.shape[-2:], pixels.shape[:-3].numel()
    if tiles == 1:
        across = down = 1
    elif hasattr(images, "do_image_splitting"):
        grid = images([[image]], return_row_col_info=True)
        across, down = grid["cols"][0][0], grid["rows"][0][0]
    elif hasattr(images, "do_pan_and_scan"):
        across, down = (tiles - 1, 1) if image.width >= image.height else (1, tiles - 1)
    else:
        whole = select_best_resolution((image.height, image.width), images.image_grid_pinpoints)
        across, down = whole[1] // width, whole[0] // height
    return ImageView(across * width, down * height, tiles, tokens)


def _limit_tiles(images: Any, tokens: int, tokens_per_tile: int) -> None:
    """A grid of tiles comes with one more of the whole image."""
    tiles = _tiles_in(tokens, tokens_per_tile)
    across = 1 if tokens == DEFAULT_IMAGE_TOKENS else min(math.isqrt(tiles - 1), _MOST_TILES_ACROSS)
    images.do_image_splitting = across > 1
    if across > 1:
        images.size["longest_edge"] = across * images.max_image_size["longest_edge"]


def _limit_crops(processor: Any, tokens: int) -> None:
    """Gemma 3 can cut an oblong image into two crops or more, beside the whole."""
    crops = 0 if tokens == DEFAULT_IMAGE_TOKENS else _tiles_in(tokens, processor.image_seq_length) - 1
    settings = {"do_pan_and_scan": True, "pan_and_scan_max_num_crops": crops}
    # The processor's class overrules its image processor, and only the tokenizer's saved arguments overrule that.
    for name, value in settings.items():
        processor.tokenizer.init_kwargs.pop(name, None)
        if crops > 1:
            processor.tokenizer.init_kwargs[name] = value
    vars(processor.image_processor).update(settings if crops > 1 else {"do_pan_and_scan": False})


def _limit_grids(images: Any, config: Any, tokens: int) -> None:
    """LLaVA-NeXT takes the best of its grids of tiles, which the model must know too. The default leaves it all."""
    config.all_grid_pinpoints = getattr(config, "all_grid_pinpoints", config.image_grid_pinpoints)
    if tokens != DEFAULT_IMAGE_TOKENS:
        side, patch = config.vision_config.image_size, config.vision_config.patch_size

        def most_tokens(height: int, width: int) -> int:
            return _patches_across(config) ** 2 + height // patch * (width // patch + 1)  # a token ends each line

        _tiles_in(tokens, most_tokens(side, side))
        fitting = [grid for grid in config.all_grid_pinpoints if most_tokens(*grid) <= tokens]
        images.image_grid_pinpoints = fitting or [[side, side]]
    config.image_grid_pinpoints = images.image_grid_pinpoints


def _patches_across(config: Any) -> int:
    return config.vision_config.image_size // config.vision_config.patch_size


def _tiles_in(tokens: int, tokens_per_tile: int) -> int:
    if tokens < tokens_per_tile:
        raise UserError(f"--max_image_tokens is {tokens}, and one tile takes {tokens_per_tile}. Raise it.")
    return tokens // tokens_per_tile


def _limit_pixels(images: Any, tokens: int) -> None:
    size, most = images.size, tokens * (images.patch_size * images.merge_size) ** 2
    size["shortest_edge"] = min(size["shortest_edge"], most)
    # Only the default gives way to a lower limit that the model was saved with.
    size["longest_edge"] = min(size["longest_edge"], most) if tokens == DEFAULT_IMAGE_TOKENS else most
