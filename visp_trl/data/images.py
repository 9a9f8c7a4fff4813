"""Open an image as a viewer shows it."""

import hashlib
import io
import math
import os
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from visp_trl.errors import UserError, first_line

MAX_PIXELS = 120_000_000
MAX_SIDE = 1_000_000
MAX_BYTES = 200_000_000
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}
_FORMATS = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"

DESCRIPTION = "visp_description"
"""The metadata of a card that stands in for an image."""
_MAX_DESCRIPTION = 300

# Image libraries copy an image several times, and resize a strip through an image as long as it and far wider.
_MOST_PIXELS_READ, _LONGEST_SIDE_READ = 52_000_000, 16_384
_TILE_SIDE = 1024

ImageLike = str | os.PathLike[str] | Image.Image

# A path keeps one of a URL's two slashes.
_URL = re.compile(r"(?:^|/)(https?|ftp|s3|gs|hf):/+(.*)", re.IGNORECASE)
_JPEG_END = b"\xff\xd9"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

register_heif_opener()


def load_image(source: ImageLike, *, full_size: bool = False) -> Image.Image:
    """Open an image as a viewer shows it: upright, in 8-bit RGB, the first frame, and with transparency on white.

    Args:
        source: A path, or an image, which is left unchanged.
        full_size: Whether to keep the size of a huge image or a very long strip, which is otherwise reduced.

    Returns:
        A new image.
    """
    image = source if isinstance(source, Image.Image) else _decode(Path(source))
    image.load()
    turn, description = _turn(image), image.info.get(DESCRIPTION)
    excess = max(math.sqrt(image.width * image.height / _MOST_PIXELS_READ), max(image.size) / _LONGEST_SIDE_READ)
    image = _rgb(image, 1 if full_size else max(1, math.ceil(excess)))
    # With its EXIF, the next reader would turn it again.
    image.info = {DESCRIPTION: str(description)[:_MAX_DESCRIPTION]} if description else {}
    return image if turn is None else image.transpose(turn)


class LazyImage(Image.Image):
    """A full-size `load_image` that holds its pixels only until its thread reads another, unless it was changed.

    So a list of them costs the memory of one, and nothing if they are not read.
    """

    _last_read = threading.local()

    def __init__(self, source: ImageLike) -> None:
        super().__init__()
        self.source, self._mode = source, "RGB"
        self._loaded: Image.Image | None = None
        self.readonly = 1  # Pillow then copies the pixels before it changes them, and the copy stays
        del self._im, self._size, self.info

    def __getattr__(self, name: str) -> Any:
        if name not in ("_im", "_size", "info"):
            raise AttributeError(name)
        loaded = self._loaded
        if loaded is None:
            if hasattr(self._last_read, "image") and (previous := self._last_read.image()) is not None:
                previous._loaded = None
            loaded = self._loaded = load_image(self.source, full_size=True)
            self._last_read.image = weakref.ref(self)
            vars(self).setdefault("_size", loaded.size)
            vars(self).setdefault("info", loaded.info)
        return getattr(loaded, name)


def jpeg_thumbnail(source: ImageLike, side: int, quality: int = 75) -> bytes:
    """The image as a JPEG file that fits in a square of `side` pixels."""
    image, content = load_image(source), io.BytesIO()
    image.thumbnail((side, side))
    image.save(content, "JPEG", quality=quality)
    return content.getvalue()


def pixel_digest(image: Image.Image) -> str:
    """A hash that is equal for images with the same size and pixels."""
    content = hashlib.sha256(repr((image.mode, image.size)).encode())
    for box in _tiles(image.size, _TILE_SIDE):
        content.update(image.crop(box).tobytes())
    return content.hexdigest()[:32]


def image_problem(path: str) -> str | None:
    """Why the file cannot be used, or None."""
    try:
        _decode(Path(path), thumbnail=True)
    except UserError as error:
        return str(error)
    return None


def is_image_file(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def list_images(folder: Path) -> list[str]:
    """The sorted paths of the folder's visible image files."""
    return sorted(str(path) for path in folder.iterdir() if is_image_file(path) and path.name[0] != ".")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """What makes the image upright, if anything. `ImageOps.exif_transpose` would fail on a damaged tag."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer ignores EXIF that it cannot parse, and the parser raises many types
        return None


def _tiles(size: tuple[int, int], side: int) -> Iterator[tuple[int, int, int, int]]:
    width, height = size
    for top in range(0, height, side):
        for left in range(0, width, side):
            yield left, top, min(left + side, width), min(top + side, height)


def _rgb(image: Image.Image, divisor: int) -> Image.Image:
    """Convert and reduce a tile at a time, since each step makes a copy of up to eight bytes a pixel."""
    if image.mode == "RGB" and not image.has_transparency_data:
        return image.reduce(divisor)
    # `convert` would clip deep grey to black or white.
    eight_bits = _grey_scale(image) if image.mode.startswith(("I", "F")) else None
    whole = Image.new("RGB", (math.ceil(image.width / divisor), math.ceil(image.height / divisor)))
    for box in _tiles(image.size, _TILE_SIDE // divisor * divisor):
        tile = image.crop(box)
        if eight_bits:
            tile = Image.fromarray(eight_bits(tile).astype(np.uint8))
        if tile.has_transparency_data:
            tile = Image.alpha_composite(Image.new("RGBA", tile.size, "white"), tile.convert("RGBA"))
        whole.paste(tile.convert("RGB").reduce(divisor), (box[0] // divisor, box[1] // divisor))
    return whole


def _grey_scale(image: Image.Image) -> Callable[[Image.Image], np.ndarray]:
    """From a tile of a deep grey image to its levels from 0 to 255."""
    if image.mode.startswith("I;16"):
        return lambda tile: np.asarray(tile) >> 8
    sample_format = getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat, (1,))
    is_unsigned = (image.mode, image.format, sample_format) == ("I", "TIFF", (1,))  # Pillow holds them as signed

    def levels(tile: Image.Image) -> np.ndarray:
        values = np.asarray(tile).view(np.uint32) if is_unsigned else np.asarray(tile)
        return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)

    ranges = [(part.min(), part.max()) for part in map(levels, map(image.crop, _tiles(image.size, _TILE_SIDE)))]
    black = min(np.min(ranges), 0)
    # These formats do not say what white is. It is the top of the usual range that the values fill, or their peak.
    peak = np.max(ranges) - black
    usual = (top for top in (2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1) if top / 4 <= peak <= top)
    white = 1 if peak <= 1 else next(usual, peak)
    return lambda tile: ((levels(tile) - black) / white * 255).round()


def _decode(path: Path, thumbnail: bool = False) -> Image.Image:
    too_large = (
        f"image {path} is over the limit of {MAX_PIXELS // 10**6} megapixels, {MAX_SIDE:,} pixels a side "
        f"or {MAX_BYTES // 10**6} MB"
    )
    try:
        if not path.is_file():
            raise UserError(_why_absent(path))
        if path.stat().st_size > MAX_BYTES:
            raise UserError(too_large)
        content = path.read_bytes()
        image = _open(content)
        if image.format == "EPS":  # it is a program, which Pillow would have Ghostscript run
            raise Image.UnidentifiedImageError
        if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
            raise UserError(too_large)
        if thumbnail and image.format in ("JPEG", "MPO"):  # it is still read to its end, several times faster
            image.draft(None, (1, 1))
        try:
            image.load()
        except OSError:
            content = content.removesuffix(_JPEG_END[:1])
            if image.format not in ("JPEG", "MPO") or not _lacks_only_its_end(content):
                raise
            image = _open(content + _JPEG_END)
            image.load()
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except Image.UnidentifiedImageError:
        problem = "is a PDF" if content.startswith(b"%PDF") else "is damaged, or not in a known image format"
        raise UserError(f"image {path} {problem}. Save it as {_FORMATS}") from None
    except Exception as error:  # each format's decoder has its own types
        raise UserError(f"image {path} cannot be read: {first_line(error)}") from None
    return image


def _why_absent(path: Path) -> str:
    if url := _URL.search(path.as_posix()):
        return f"image {url[1]}://{url[2]} is a URL, and none is fetched. Download it, and give the file's path"
    return f"image {path} is a folder" if path.is_dir() else f"image {path} does not exist"


def _open(content: bytes) -> Image.Image:
    with warnings.catch_warnings(action="ignore"):  # of its size, which is checked here, and of damaged tags
        return Image.open(io.BytesIO(content))


def _lacks_only_its_end(jpeg: bytes) -> bool:
    """Whether a JPEG has all its pixels: only a truncated one changes with the bytes that follow it."""

    def pixels(filler: bytes) -> str:
        restarts = b"".join(filler + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))
        return pixel_digest(_open(jpeg + restarts + filler + _JPEG_END))

    try:
        return pixels(bytes(64)) == pixels(bytes(range(191, 255))) == pixels(b"\x55\xaa" * 32)
    except OSError:
        return False
