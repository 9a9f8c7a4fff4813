"""One call of a decoder, and its translation to and from a packed row."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from visp_trl.engine.prefixes import Packing, pack

DEEP_FEATURES, DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"
"""Qwen3-VL adds image features to later layers too."""
_SAMPLED_COORDINATES = 4


@dataclass
class OuterInputs:
    """What a vision-language model was given, and does not hand down to its decoder."""

    ids: Tensor | None
    """Equal only for tokens whose embeddings get their gradient from the same place. None if that is not known."""
    attention_mask: Any
    is_two_way: Tensor | None
    trusts_masks: bool
    """Whether the masks that it makes of `attention_mask` are known to be the usual ones."""
    unnumbered_ids: Tensor | None = None
    """The ids, while they wait for a number for each image."""

    def number_images(self, features: Any, image_token_id: int) -> None:
        """Give each distinct image's tokens an id of their own."""
        ids, numbers = self.unnumbered_ids, getattr(features, "numbers", None)
        if ids is not None and numbers is not None and (is_image := ids == image_token_id).sum() == len(numbers):
            self.ids = ids.masked_scatter(is_image, -1 - numbers.to(ids))


OUTER_INPUTS: ContextVar[OuterInputs | None] = ContextVar("outer_inputs", default=None)


def padding_mask(inputs: dict[str, Any]) -> Any:
    """The call's (rows, columns) mask or None, where that is all that its masks say."""
    outer, mask = OUTER_INPUTS.get(), inputs.get("attention_mask")
    return outer.attention_mask if outer and outer.trusts_masks and isinstance(mask, dict) else mask


class Batch:
    """The inputs of a call that starts its rows."""

    def __init__(self, decoder: Any, inputs: dict[str, Any], may_move_rows: bool) -> None:
        outer, ids, embeddings = OUTER_INPUTS.get(), inputs.get("input_ids"), inputs.get("inputs_embeds")
        self.inputs = inputs
        self.embeddings: Tensor = decoder.get_input_embeddings()(ids) if embeddings is None else embeddings
        self.ids: Tensor | None = outer.ids if ids is None and outer else ids
        self.shape, device = self.embeddings.shape[:2], self.embeddings.device
        mask, two_way = padding_mask(inputs), outer.is_two_way if outer else None
        self.is_real = torch.ones(self.shape, dtype=torch.bool) if mask is None else mask.bool().cpu()
        self.is_two_way = (torch.zeros_like(self.is_real) if two_way is None else two_way.cpu() & self.is_real).numpy()

        given = inputs.get("position_ids")
        given = torch.arange(self.shape[1], device=device)[None] if given is None else given
        self.given_positions = given.expand(*given.shape[:-2], *self.shape)
        self.positions = self.given_positions.reshape(-1, *self.shape).cpu()
        """(axes, rows, columns)"""
        self.last_position = int(self.positions.max())
        if may_move_rows:  # so that a common start is found behind unequal padding
            starts = self.is_real.int().argmax(1)
            self.positions = self.positions - self.positions[:, torch.arange(len(starts)), starts][..., None]

    def packing(self) -> Packing | None:
        """None if packing would change the result."""
        if self.ids is None and self.embeddings.requires_grad:
            return None  # each row's embeddings may want a gradient of their own
        if padding_mask(self.inputs) is None and len(self.positions) != 3 and (self.positions[0].diff() != 1).any():
            return None  # several sequences share a row already
        step = max(1, self.embeddings.shape[2] // _SAMPLED_COORDINATES)
        samples = self.embeddings.detach()[..., ::step].float().contiguous().view(torch.int32).cpu()
        ids = [] if self.ids is None else [self.ids.cpu()[..., None]]
        kinds = torch.cat([*ids, self.positions.permute(1, 2, 0), samples], dim=2)
        packing = pack(kinds.numpy(), self.is_real.numpy(), self.is_two_way)
        return packing if packing and self._borrows_equal_tokens(packing) else None

    def packed(self, packing: Packing) -> dict[str, Any]:
        """The decoder's inputs for the packed row."""
        sources = torch.from_numpy(packing.sources)
        positions = self.positions.flatten(1)[:, sources]
        # Some rotary embeddings choose their frequencies by a call's last position, which padding may have held.
        if len(sources) == packing.real_tokens and positions.max() < self.last_position:
            sources, positions = torch.cat([sources, sources[:1]]), torch.cat([positions, positions[:, :1]], dim=1)
        positions[:, packing.real_tokens :] = self.last_position
        device = self.embeddings.device
        sources, positions = sources.to(device), positions.to(device)
        return self._with(
            sources[None],
            position_ids=positions[:, None] if self.given_positions.ndim == 3 else positions,
            attention_mask=self.embeddings.new_empty(1, 1, 0, 0),  # a finished mask, so that none is built
        )

    def rows(self, rows: list[int]) -> dict[str, Any]:
        """The stock decoder's inputs for some of the rows."""
        mask = self.inputs.get("attention_mask")
        masks = mask if isinstance(mask, dict) else {None: mask}
        masks = {kind: None if whole is None else whole[rows] for kind, whole in masks.items()}
        places = torch.arange(self.shape.numel(), device=self.embeddings.device).view(self.shape)[rows]
        return self._with(
            places, position_ids=self.given_positions[..., rows, :], attention_mask=masks.get(None, masks)
        )

    def _with(self, places: Tensor, **changes: Any) -> dict[str, Any]:
        changes["inputs_embeds"] = gather(self.embeddings.flatten(0, 1), places)
        if self.inputs.get(DEEP_FEATURES) is not None:
            changes[DEEP_PLACES], changes[DEEP_FEATURES] = self._deep_features(places)
        return self.inputs | {"input_ids": None, "cache": None, "use_cache": False} | changes

    def _deep_features(self, places: Tensor) -> tuple[Tensor, list[Tensor]]:
        is_image = self.inputs[DEEP_PLACES].flatten()
        numbers = (is_image.cumsum(0) - 1)[places][is_image[places]]
        return is_image[places], [gather(features, numbers) for features in self.inputs[DEEP_FEATURES]]

    @torch.no_grad()
    def _borrows_equal_tokens(self, packing: Packing) -> bool:
        """Rows were matched by a few numbers for each token. This compares all of them."""
        places = torch.arange(self.shape.numel()).view(self.shape)
        stand_ins = torch.from_numpy(packing.sources[packing.places])
        is_borrowed = self.is_real & (places != stand_ins)
        sides = [side[is_borrowed].to(self.embeddings.device) for side in (places, stand_ins)]
        if not torch.equal(*(gather(self.embeddings.flatten(0, 1), side) for side in sides)):
            return False
        if self.inputs.get(DEEP_FEATURES) is None:
            return True
        return all(map(torch.equal, *(self._deep_features(side)[1] for side in sides)))


def gather(states: Tensor, places: Tensor) -> Tensor:
    """`states[places]`, with a faster backward pass."""
    return states.index_select(0, places.flatten().to(states.device)).view(*places.shape, *states.shape[1:])
