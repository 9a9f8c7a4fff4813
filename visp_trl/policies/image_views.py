"""Tell the user how much of an image a model gets."""

import logging
from collections.abc import Mapping
from typing import Any

from visp_trl.data.images import load_image
from visp_trl.policies.processor import PolicyProcessor, Rows

logger = logging.getLogger(__name__)

_SAMPLED_IMAGES = 5
_MUCH = 2.0


def describe_view(processor: PolicyProcessor, row: Mapping[str, Any]) -> tuple[float, str]:
    """How many times a row's `image` is shrunk, along the side that loses more, and a phrase with the figures."""
    (width, height), view = load_image(row["image"]).size, processor.view_image(row)
    tiles = f", in {view.tiles} tiles (one is the whole image)" if view.tiles > 1 else ", in one tile"
    tokens = "" if view.tokens is None else f"{tiles}, as {view.tokens} tokens"
    phrase = f"{width}×{height} pixels, read at {view.width}×{view.height}{tokens}"
    return max(width / view.width, height / view.height), phrase


def log_shrinking(processor: PolicyProcessor, rows: Rows) -> None:
    """Say so if the model gets the rows' usual image at half its size or less, judging by a few of them."""
    shown = processor.by_image(rows)
    sampled = shown[:: len(shown) // _SAMPLED_IMAGES + 1]
    views = sorted(describe_view(processor, row) for row in sampled)
    if views and (usual := views[len(views) // 2])[0] >= _MUCH:
        advice = "raise --max_image_tokens" if processor.reads_descriptions else "choose a --policy_model"
        logger.info("Images are shrunk %.1f times: a usual one is %s. If small print matters, %s.", *usual, advice)
