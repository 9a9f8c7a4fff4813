"""Preprocess and encode each distinct image once, and remember the results in bounded memory."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import xxhash
from cachetools import LRUCache
from PIL import Image
from torch import Tensor, nn
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutputWithPooling

from visp_trl.engine.families import STACKED_FEATURES, ImageLayout, family
from visp_trl.engine.modules import has_adapters_by_row, has_noise, is_sharded

FEATURE_BYTES = 2**30
_PIXEL_BYTES = 2**27
_SAMPLED_WEIGHTS = 16

Features = tuple[Tensor, ...]
"""One image's (tokens, width) for the decoder's input, and then those for each later layer that is fed."""


@dataclass
class ImageFeatures(BaseModelOutputWithPooling):
    """What a vision-language model takes as `mm_encoder_outputs["image"]`."""

    deepstack_features: list[list[Tensor]] | None = None

    @classmethod
    def of(cls, model: nn.Module, images: Sequence[Features]) -> Self:
        """From each image's features, in the order of the batch. An image that recurs is the same object each time."""
        first, *later = map(list, zip(*images, strict=True))
        pooled = torch.stack(first) if family(model) in STACKED_FEATURES else first
        features = cls(pooler_output=pooled, deepstack_features=later or None)
        numbers = {id(image): number for number, image in enumerate(images)}
        # For each token, a number that only equal images share. It is no field, since `generate` rearranges those.
        features.numbers = torch.cat([torch.full((len(image[0]),), numbers[id(image)]) for image in images])
        return features


def features_by_image(output: Any) -> list[Features]:
    """Take apart what `get_image_features` returned."""
    return list(zip(output.pooler_output, *(getattr(output, "deepstack_features", None) or ()), strict=True))


class SharedEncoder:
    """A vision-language model's `get_image_features`, on the distinct images that it has not read before."""

    def __init__(self, model: nn.Module, decoder: nn.Module | None, layout: ImageLayout, limit: int) -> None:
        self.model, self.decoder, self.layout, self.limit = model, decoder, layout, limit
        self.known: LRUCache[Hashable, Features] = LRUCache(limit, getsizeof=_bytes_of)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model starts with nothing remembered."""
        return type(self), (self.model, self.decoder, self.layout, self.limit)

    def __call__(self, stock: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """`ImageFeatures`, or the stock output for a call that cannot be shared."""
        signature = inspect.signature(stock)
        named = signature.bind(*args, **options).arguments
        further = named.pop("kwargs", {})
        parts = encoder_parts(self.model, self.decoder)
        is_unusual = any(isinstance(value, Tensor) and value.ndim for value in further.values())
        is_unusual |= bool(further.get("output_hidden_states") or further.get("output_attentions"))
        if is_unusual or named["pixel_values"].requires_grad or has_noise(parts) or has_adapters_by_row(parts):
            return stock(*args, **options)

        images = self._split(named)
        # A row with no image has only blank tiles. Given those alone, an encoder fails or takes one for an image.
        is_blank = [self.layout == "rows" and not image[0][-1].any() for image in images]
        if all(is_blank):
            return stock(*args, **options)
        settings = [getattr(self.model.config, name, None) if named.get(name) is None else named[name]
                    for name in signature.parameters if not isinstance(named.get(name), Tensor)]  # fmt: skip
        # With sharded weights every process must run the encoder, whatever it remembers.
        may_keep = not (trains(self.model, self.decoder) or is_sharded(self.model))
        may_keep &= not any(weight.is_meta for weight in encoder_weights(self.model, self.decoder))  # offloaded
        state = self._state(settings) if may_keep else None
        keys = [(state, _digest(image)) for image in images]
        found = {key: self.known[key] for key in keys if key in self.known}
        if missing := {key: place for place, key in enumerate(keys) if key not in found and not is_blank[place]}:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not may_keep):
                output = stock(**named | self._select(named, list(missing.values())), **further)
            found |= zip(missing, features_by_image(output), strict=True)
            for key in missing if may_keep else ():
                if _bytes_of(found[key]) <= self.limit:
                    self.known[key] = tuple(layer.to("cpu", copy=True) for layer in found[key])

        device = named["pixel_values"].device
        found = {key: tuple(layer.to(device) for layer in features) for key, features in found.items()}
        nothing = tuple(layer[:0] for layer in next(iter(found.values())))
        return ImageFeatures.of(self.model, [found.get(key, nothing) for key in keys])

    def _split(self, named: dict[str, Any]) -> list[list[Tensor]]:
        """Each image's part of each tensor."""
        pixels, others = named["pixel_values"], [value for name, value in named.items() if _is_other(name, value)]
        if self.layout == "patches":
            pixels = pixels.split(named["image_grid_thw"].prod(-1).tolist())
        images = [list(parts) for parts in zip(pixels, *others, strict=True)]
        if self.layout == "rows":  # how many blank tiles follow depends on the batch
            for parts in images:
                while len(parts[0]) > 1 and not parts[0][-1].any():
                    parts[:] = (part[:-1] for part in parts)
        return images

    def _select(self, named: dict[str, Any], places: list[int]) -> dict[str, Tensor]:
        chosen = {name: value[places] for name, value in named.items() if _is_other(name, value)}
        pixels = named["pixel_values"]
        if self.layout != "patches":
            return chosen | {"pixel_values": pixels[places]}
        images = pixels.split(named["image_grid_thw"].prod(-1).tolist())
        return chosen | {"pixel_values": torch.cat([images[place] for place in places])}

    def _state(self, settings: list[Any]) -> Hashable:
        """Changes with the precision, and when the frozen weights are loaded, merged or averaged anew."""
        weights = [weight.detach().flatten() for weight in encoder_weights(self.model, self.decoder)]
        device = weights[0].device
        samples = [weight[:: len(weight) // _SAMPLED_WEIGHTS + 1].to(device, torch.float32) for weight in weights]
        precision = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        return _digest([torch.cat(samples)]), weights[0].dtype, precision, repr(settings)


def encoder_parts(model: nn.Module, decoder: nn.Module | None) -> list[nn.Module]:
    return [part for part in model.children() if part is not decoder]


def encoder_weights(model: nn.Module, decoder: nn.Module | None) -> list[nn.Parameter]:
    parts = encoder_parts(model, decoder)
    return [*model.parameters(recurse=False), *(weight for part in parts for weight in part.parameters())]


def trains(model: nn.Module, decoder: nn.Module | None) -> bool:
    """Whether the vision encoder learns. An adapter in it counts even while it is turned off."""
    modules = (module for part in encoder_parts(model, decoder) for module in part.modules())
    has_adapter = any(hasattr(module, "_disable_adapters") for module in modules)
    return has_adapter or any(weight.requires_grad for weight in encoder_weights(model, decoder))


class SharedImageProcessor:
    """Stands in for a processor's `image_processor`, and gives it each distinct image once."""

    def __init__(self, stock: Any, layout: ImageLayout) -> None:
        self.stock, self.layout = stock, layout
        self.known: LRUCache[Hashable, dict[str, Any]] = LRUCache(_PIXEL_BYTES, getsizeof=_bytes_of_values)

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __call__(self, images: Any, **options: Any) -> Any:
        rows = [row if isinstance(row, list | tuple) else [row] for row in images] if isinstance(images, list) else []
        flat = [image for row in rows for image in row]
        is_nested = self.layout != "rows" or all(isinstance(row, list | tuple) for row in images)
        if not (flat and is_nested and all(isinstance(image, Image.Image) for image in flat)):
            return self.stock(images, **options)
        options["return_tensors"] = "pt"
        settings = repr((sorted(options.items()), self.stock.to_dict()))
        groups = rows if self.layout == "rows" else [[image] for image in flat]
        keys = [(settings, *map(_image_digest, group)) for group in groups]
        found = {key: self.known[key] for key in keys if key in self.known}
        for key, group in zip(keys, groups, strict=True):
            if group and key not in found:
                found[key] = dict(self.stock([group] if self.layout == "rows" else group, **options))
                if _bytes_of_values(found[key]) <= _PIXEL_BYTES:
                    self.known[key] = found[key]
        # A row with no image has no tiles.
        blank: dict[str, Any] = {name: value[:, :0] if isinstance(value, Tensor) and value.ndim > 1 else [[]]
                 for name, value in next(iter(found.values())).items()}  # fmt: skip
        return BatchFeature({name: _join([found.get(key, blank)[name] for key in keys]) for name in blank})


def _join(parts: Sequence[Any]) -> Any:
    """End to end along the first axis, with zeros to fill the others."""
    if not isinstance(parts[0], Tensor):
        return [item for part in parts for item in part]
    shape = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
    if all(list(part.shape[1:]) == shape for part in parts):
        return torch.cat(list(parts))
    joined = parts[0].new_zeros(sum(map(len, parts)), *shape)
    for target, part in zip(joined.split([*map(len, parts)]), parts, strict=True):
        target[tuple(map(slice, part.shape))] = part
    return joined


def _is_other(name: str, value: Any) -> bool:
    return name != "pixel_values" and isinstance(value, Tensor)


def _digest(tensors: Iterable[Tensor]) -> bytes:
    hashed = xxhash.xxh3_128()
    for tensor in tensors:
        hashed.update(repr((tensor.shape, tensor.dtype)).encode())
        hashed.update(tensor.detach().flatten().cpu().contiguous().view(torch.uint8).numpy().data)
    return hashed.digest()


def _image_digest(image: Image.Image) -> Hashable:
    colours = repr((image.getpalette(), image.info.get("transparency")))
    return image.mode, image.size, colours, xxhash.xxh3_128_digest(image.tobytes())


def _bytes_of(tensors: Iterable[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))


def _bytes_of_values(tensors: dict[str, Any]) -> int:
    return _bytes_of(tensors.values())
