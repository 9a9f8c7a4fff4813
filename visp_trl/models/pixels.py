"""Resize and normalise pictures for an image tower."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from transformers import ImageProcessingMixin

from visp_trl.data.images import ImageLike, load_image
from visp_trl.models.pretrained import loading, locate
from visp_trl.storage import write_json

_VILT_MAX_ASPECT = 1333 / 800


@dataclass(frozen=True)
class PixelSpec:
    """Saved with a model, so that its inputs do not depend on which image libraries are installed."""

    size: int
    mean: Sequence[float]
    std: Sequence[float]
    resample: int
    patch_size: int | None = None
    """Set for ViLT, which keeps the aspect ratio in whole patches. Otherwise pictures become squares."""

    @classmethod
    def for_model(cls, name: str, config: Any) -> Self:
        with loading(name):
            saved, _ = ImageProcessingMixin.get_image_processor_dict(locate(name))
        is_vilt = config.model_type == "vilt"
        return cls(
            size=getattr(config, "vision_config", config).image_size,
            mean=saved["image_mean"],
            std=saved["image_std"],
            resample=int(saved.get("resample", Image.Resampling.BICUBIC if is_vilt else Image.Resampling.BILINEAR)),
            patch_size=config.patch_size if is_vilt else None,
        )

    def save_for_model(self, folder: Path) -> None:
        """What `for_model` reads."""
        saved = {"image_mean": self.mean, "image_std": self.std, "resample": self.resample}
        write_json(folder / "preprocessor_config.json", saved)

    def __call__(self, source: ImageLike) -> torch.Tensor:
        """Shape (3, height, width)."""
        image = load_image(source)
        pixels = np.asarray(image.resize(self._fit(*image.size), self.resample), dtype=np.float32) / 255
        normalised = (pixels - np.asarray(self.mean, np.float32)) / np.asarray(self.std, np.float32)
        return torch.from_numpy(normalised).permute(2, 0, 1).contiguous()

    def _fit(self, width: int, height: int) -> tuple[int, int]:
        patch = self.patch_size
        if patch is None:
            return self.size, self.size
        scale = min(self.size / min(width, height), int(self.size * _VILT_MAX_ASPECT) / max(width, height))
        across, down = (max(1, int(side * scale + 0.5) // patch) for side in (width, height))
        return across * patch, down * patch
