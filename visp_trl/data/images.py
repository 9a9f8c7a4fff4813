"""Open an image as a viewer shows it."""

import io
import os
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from visp_trl.errors import UserError, first_line

MAX_PIXELS = 120_000_000
MAX_BYTES = 200_000_000
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"}

ImageLike = str | os.PathLike[str] | Image.Image


def load_image(source: ImageLike) -> Image.Image:
    """An upright 8-bit RGB picture: the first frame, with transparency on white."""
    image = ImageOps.exif_transpose(source if isinstance(source, Image.Image) else _decode(Path(source)))
    if image.mode.startswith("I"):  # `convert` would clip 16-bit grey to white
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def image_problem(path: str) -> str | None:
    """Why the file cannot be used, or None."""
    try:
        _decode(Path(path), thumbnail=True)
    except UserError as error:
        return str(error)
    return None


def _decode(path: Path, thumbnail: bool = False) -> Image.Image:
    too_large = f"image {path} is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES // 10**6} MB"
    try:
        if not path.is_file():
            raise UserError(f"image {path} does not exist")
        if path.stat().st_size > MAX_BYTES:
            raise UserError(too_large)
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(path.read_bytes()))
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        if thumbnail:  # a JPEG is still read to its end, several times faster
            image.draft(None, (1, 1))
        image.load()
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except Image.UnidentifiedImageError:
        raise UserError(f"image {path} is not in a known image format") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"image {path} cannot be read: {first_line(error)}") from None
    return image


def list_images(folder: Path) -> list[str]:
    return sorted(str(path) for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
