"""Resize and normalise images for a vision encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers
from PIL import Image

from visp_trl.data.images import ImageLike, load_image
from visp_trl.errors import UserError
from visp_trl.migrations.formats import updated_preprocessor
from visp_trl.models.pretrained import loading, locate
from visp_trl.storage import write_json

_VILT_MAX_ASPECT = 1333 / 800
_WIDEST_CROPPED = 64


@dataclass(frozen=True)
class PixelSpec:
    """How to turn an image into pixels. It is saved with a model, so that no installed library changes them."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resample: int
    patch_size: int | None = None
    """Set for ViLT, which keeps the aspect ratio in whole patches. Otherwise images become squares."""
    crop_from: int | None = None
    """Set where the square is cut from the centre, as for CLIP: the side that the image is resized to first."""
    keep_aspect: bool = False
    """Whether `crop_from` is the shorter side alone."""

    @classmethod
    def for_model(cls, name: str, config: Any) -> Self:
        """Copy what the model's own processor does. If that is more than we can do, the model is refused."""
        with loading(name):
            location = locate(name, weights=False)
            saved, _ = transformers.ImageProcessingMixin.get_image_processor_dict(location)
            if not saved.keys() & {"image_processor_type", "feature_extractor_type"}:
                return cls._from_settings(updated_preprocessor(saved, config), config)
            stock = transformers.AutoImageProcessor.from_pretrained(location, backend="pil", trust_remote_code=False)
            spec = cls._from_settings(stock.to_dict(), config)
            if not spec._agrees_with(stock):
                raise UserError(
                    f"`{name}` prepares images with {type(stock).__name__}, in a way that visp-trl cannot repeat. "
                    "Choose a model that resizes them to a square or crops their centre, such as ViT, CLIP or SigLIP."
                )
        return spec

    @classmethod
    def _from_settings(cls, saved: dict[str, Any], config: Any) -> Self:
        is_vilt, sides = config.model_type == "vilt", saved.get("size") or {}
        if isinstance(sides, int):
            sides = {"height": sides}
        side = sides.get("shortest_edge") or sides.get("height") or getattr(config, "vision_config", config).image_size
        crops, normalises = saved.get("do_center_crop") and not is_vilt, saved.get("do_normalize", True)
        return cls(
            size=saved["crop_size"]["height"] if crops else side,
            mean=_listed(saved["image_mean"] if normalises else 0.0),
            std=_listed(saved["image_std"] if normalises else 1.0),
            resample=int(saved.get("resample", Image.Resampling.BICUBIC if is_vilt else Image.Resampling.BILINEAR)),
            patch_size=config.patch_size if is_vilt else None,
            crop_from=side if crops else None,
            keep_aspect=bool(crops and sides.get("shortest_edge")),
        )

    def _agrees_with(self, processor: Any) -> bool:
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 131, 3), dtype=np.uint8))
        ours, theirs = self(image), processor(image, return_tensors="pt")["pixel_values"][0]
        return ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), atol=1e-3)

    def save_for_model(self, folder: Path) -> None:
        """Save the preprocessor's config that `for_model` reads."""
        side = self.crop_from or self.size
        saved = {
            "image_mean": self.mean,
            "image_std": self.std,
            "resample": self.resample,
            "size": {"shortest_edge": side} if self.keep_aspect else {"height": side, "width": side},
            "do_center_crop": self.crop_from is not None,
            "crop_size": {"height": self.size, "width": self.size},
        }
        write_json(folder / "preprocessor_config.json", saved)

    def __call__(self, source: ImageLike) -> torch.Tensor:
        """The image as (3, height, width) pixels."""
        pixels = np.asarray(self._resized(load_image(source)), dtype=np.float32) / 255
        normalised = (pixels - np.asarray(self.mean, np.float32)) / np.asarray(self.std, np.float32)
        return torch.from_numpy(normalised).permute(2, 0, 1).contiguous()

    def _resized(self, image: Image.Image) -> Image.Image:
        if self.crop_from is None:
            return image.resize(self._fit(*image.size), self.resample)
        sides = [self.crop_from] * 2
        if self.keep_aspect:
            # A strip one pixel high would grow to gigabytes, of which only the centre is kept.
            image = _centre(image, *(min(side, _WIDEST_CROPPED * min(image.size)) for side in image.size))
            sides = [int(self.crop_from * side / min(image.size)) for side in image.size]
        return _centre(image.resize((sides[0], sides[1]), self.resample), self.size, self.size)

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        patch = self.patch_size
        if patch is None:
            return self.size, self.size
        scale = min(self.size / min(width, height), int(self.size * _VILT_MAX_ASPECT) / max(width, height))
        across, down = (max(1, int(side * scale + 0.5) // patch) for side in (width, height))
        return across * patch, down * patch


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _listed(value: float | Sequence[float]) -> list[float]:
    return list(value) if isinstance(value, Sequence) else [value] * 3
