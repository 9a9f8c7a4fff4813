"""Open an image as a viewer shows it."""

import io
import os
import re
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

from visp_trl.errors import UserError, first_line

MAX_PIXELS = 120_000_000
MAX_BYTES = 200_000_000
SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"}

DESCRIPTION = "visp_description"
"""The metadata of a card that stands in for a picture."""
_MAX_DESCRIPTION = 300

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


def load_image(source: ImageLike) -> Image.Image:
    """An upright 8-bit RGB picture: the first frame, with transparency on white."""
    image = source if isinstance(source, Image.Image) else _decode(Path(source))
    image.load()
    turn, description = _turn(image), image.info.get(DESCRIPTION)
    if image.mode.startswith(("I", "F")):  # `convert` would clip deep grey to black or white
        image = Image.fromarray(_eight_bits(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    # With its EXIF, the next reader would turn it again.
    image.info = {DESCRIPTION: str(description)[:_MAX_DESCRIPTION]} if description else {}
    return image if turn is None else image.transpose(turn)


def image_problem(path: str) -> str | None:
    """Why the file cannot be used, or None."""
    try:
        _decode(Path(path), thumbnail=True)
    except UserError as error:
        return str(error)
    return None


def list_images(folder: Path) -> list[str]:
    return sorted(str(path) for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also writes the other tags back, and fails on a damaged one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer ignores EXIF that it cannot parse, and the parser raises many types
        return None


def _eight_bits(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        return (values >> 8).astype(np.uint8)
    if image.mode == "I" and getattr(image, "tag_v2", {}).get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        values = values.view(np.uint32) if image.format == "TIFF" else values  # Pillow holds them as signed
    levels = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    levels -= min(levels.min(), 0)
    # These formats do not say what white is. It is the top of the usual range that the values fill, or their peak.
    peak = levels.max()
    usual = (top for top in (2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1) if top / 4 <= peak <= top)
    return (levels / (1 if peak <= 1 else next(usual, peak)) * 255).round().astype(np.uint8)


def _decode(path: Path, thumbnail: bool = False) -> Image.Image:
    too_large = f"image {path} is over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_BYTES // 10**6} MB"
    try:
        if not path.is_file():
            raise UserError(_why_absent(path))
        if path.stat().st_size > MAX_BYTES:
            raise UserError(too_large)
        content = path.read_bytes()
        image = _open(content)
        if image.width * image.height > MAX_PIXELS:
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
        raise UserError(f"image {path} is damaged, or not in a known image format") from None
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
    """A whole picture is the same whatever follows it, while a truncated one takes that for its missing part."""

    def pixels(filler: bytes) -> bytes:
        restarts = b"".join(filler + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8))
        return _open(jpeg + restarts + filler + _JPEG_END).tobytes()

    try:
        return pixels(bytes(64)) == pixels(bytes(range(191, 255))) == pixels(b"\x55\xaa" * 32)
    except OSError:
        return False
