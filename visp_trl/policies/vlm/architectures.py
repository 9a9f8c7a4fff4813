"""What differs between the vision-language architectures that we run."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from visp_trl.errors import UserError
from visp_trl.policies.interface import EncodedImage
from visp_trl.policies.processor import DEFAULT_IMAGE_TOKENS

_MOST_TILES_ACROSS = 4  # no SmolVLM was trained on more


class Architecture:
    """Module names are those under the stock model's `model`."""

    tower: Sequence[str] = ("vision_model", "connector")
    decoder = "text_model"
    picture_inputs: Sequence[str] = ("pixel_values", "pixel_attention_mask")
    picture_attends_both_ways = False
    overflows_in_fp16 = False

    def limit_picture(self, processor: Any, tokens: int) -> None:
        """Set the resolution in the stock processor, which saves it. A grid of tiles comes with one of the whole."""
        pictures, tiles = processor.image_processor, tokens // processor.image_seq_len
        if not tiles:
            raise UserError(f"--max_image_tokens is {tokens}, and one tile takes {processor.image_seq_len}. Raise it.")
        across = 1 if tokens == DEFAULT_IMAGE_TOKENS else min(math.isqrt(tiles - 1), _MOST_TILES_ACROSS)
        pictures.do_image_splitting = across > 1
        if across > 1:
            pictures.size["longest_edge"] = across * pictures.max_image_size["longest_edge"]

    def states(self, features: Any) -> Tensor:
        """From `get_image_features` on one picture: (1, tokens, width), and one more row for each later layer fed."""
        return torch.cat(list(features.pooler_output))[None]

    def positions(self, model: Any, ids: Tensor, is_picture: Tensor, picture: EncodedImage) -> Tensor:
        """(axes, tokens), for one prompt."""
        return torch.arange(len(ids), device=ids.device)[None]

    def position_ids(self, positions: Tensor) -> Tensor:
        """As the decoder takes them. Text may come with one axis, where it has the same position on all."""
        return positions

    def decoder_inputs(self, is_picture: Tensor, states: Tensor) -> dict[str, Any]:
        """What the decoder takes beside the embeddings, where the tokens include pictures."""
        return {}


class Gemma3(Architecture):
    tower = ("vision_tower", "multi_modal_projector")
    decoder = "language_model"
    picture_inputs = ("pixel_values",)
    picture_attends_both_ways = True
    overflows_in_fp16 = True

    def limit_picture(self, processor: Any, tokens: int) -> None:
        # Its processor crops only when a call asks for that, so a saved model could not keep another resolution.
        if tokens not in (DEFAULT_IMAGE_TOKENS, processor.image_seq_length):
            raise UserError(
                f"Gemma 3 reads every picture as {processor.image_seq_length} tokens. Drop --max_image_tokens, or "
                "choose a SmolVLM or a Qwen-VL."
            )
        processor.image_processor.do_pan_and_scan = False


class Qwen2VL(Architecture):
    tower = ("visual",)
    decoder = "language_model"
    picture_inputs = ("pixel_values", "image_grid_thw")

    def limit_picture(self, processor: Any, tokens: int) -> None:
        pictures = processor.image_processor
        size, most = pictures.size, tokens * (pictures.patch_size * pictures.merge_size) ** 2
        size["shortest_edge"] = min(size["shortest_edge"], most)
        # Only the default gives way to a lower limit that the model was saved with.
        size["longest_edge"] = min(size["longest_edge"], most) if tokens == DEFAULT_IMAGE_TOKENS else most

    def positions(self, model: Any, ids: Tensor, is_picture: Tensor, picture: EncodedImage) -> Tensor:
        if not is_picture.any():
            return super().positions(model, ids, is_picture, picture).expand(3, -1)
        # Asked for each prompt, since the model would keep one batch's offsets and lose them when rows are dropped.
        grid = picture["image_grid_thw"].cpu()
        return model.get_rope_index(ids[None], mm_token_type_ids=is_picture.int()[None], image_grid_thw=grid)[0][:, 0]

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions.expand(3, -1)[:, None]


class Qwen3VL(Qwen2VL):
    def states(self, features: Any) -> Tensor:
        layers = [features.pooler_output, *features.deepstack_features]
        return torch.stack([one if isinstance(one, Tensor) else torch.cat(one) for one in layers])

    def decoder_inputs(self, is_picture: Tensor, states: Tensor) -> dict[str, Any]:
        return {"visual_pos_masks": is_picture[None], "deepstack_visual_embeds": list(states[1:])}


_KNOWN = {
    "idefics3": Architecture(),
    "smolvlm": Architecture(),
    "gemma3": Gemma3(),
    "qwen2_vl": Qwen2VL(),
    "qwen2_5_vl": Qwen2VL(),
    "qwen3_vl": Qwen3VL(),
}


def architecture_of(config: Any, name: object) -> Architecture:
    if config.model_type not in _KNOWN:
        raise UserError(
            f"`{name}` is a {config.model_type} model, which cannot be the --policy_model. "
            f"Choose a SmolVLM, a Qwen-VL or a Gemma 3: {', '.join(_KNOWN)}."
        )
    return _KNOWN[config.model_type]
