"""Fill in what a prompt needs from images, cached by image content and extractor."""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from tqdm.auto import tqdm

from visp_trl.context.specs import check_usable, shareable
from visp_trl.data.images import ImageLike, load_image
from visp_trl.data.rows import Row
from visp_trl.errors import UserError, first_line
from visp_trl.storage import cache_dir, digest, file_digest, write_json

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

_BATCH_SIZE = 8


def fill_context(
    rows: Sequence[Row], extractors: Mapping[str, str], device: "torch.device | None" = None, *, keep: bool = True
) -> list[Row]:
    """Copies of the rows with each null part extracted, and its extractor noted. An empty part stays empty."""
    filled = [dict(row) for row in rows]
    for part, spec in extractors.items():
        lacking = [row for row in filled if row.get(part) is None]
        if lacking:
            values = extract(part, spec, [row["image"] for row in lacking], device, keep=keep)
            for row, value in zip(lacking, values, strict=True):
                row.update({part: value, f"{part}_extractor": shareable(spec)})
    return filled


def extract(
    part: str, spec: str, images: Sequence[ImageLike], device: "torch.device | None" = None, *, keep: bool = True
) -> list[Any]:
    """Each result is stored as soon as its batch ends, so a killed extraction goes on from there.

    Without `keep` nothing is stored, for pictures that should leave no trace.
    """
    folder = cache_dir("context", f"{part}-{_identity(spec)}")
    files = [folder / f"{_content_digest(image)}.json" for image in images]
    values = {file: _stored(file, part) for file in files}
    to_do = list({file: image for file, image in zip(files, images, strict=True) if values[file] is None}.items())
    if to_do:
        extractor = _build(part, spec, _identity(spec), device)
        logger.info("Reading `%s` from %d images with %s.", part, len(to_do), spec)
        for start in tqdm(range(0, len(to_do), _BATCH_SIZE), desc=f"Extracting {part}", unit="batch", delay=2):
            batch = to_do[start : start + _BATCH_SIZE]
            for (file, _), value in zip(batch, extractor([load_image(image) for _, image in batch]), strict=True):
                if keep:
                    write_json(file, value)
                values[file] = value
    return [values[file] for file in files]


def _stored(file: Path, part: str) -> Any:
    """None if the entry is missing or damaged."""
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, list if part == "objects" else str) else None


def _content_digest(image: ImageLike) -> str:
    if isinstance(image, Image.Image):
        shown = load_image(image)
        return digest(shown.size, shown.tobytes().hex())
    return file_digest(Path(image))


def _identity(spec: str) -> str:
    """Changes when local weights do."""
    weights = Path(spec.partition(":")[2] or "\0")
    files = sorted(weights.iterdir()) if weights.is_dir() else [weights]
    return digest(spec, [file_digest(file) for file in files if file.is_file()])


@lru_cache(maxsize=3)
def _build(part: str, spec: str, identity: str, device: "torch.device | None") -> Any:
    check_usable(part, spec)
    from visp_trl.context import backends
    from visp_trl.runtime import default_device

    name, _, weights = spec.partition(":")
    try:
        return getattr(backends, name)(weights or None, device or default_device())
    except (OSError, ImportError, RuntimeError) as error:
        raise UserError(
            f"{name} could not start: {first_line(error)}. Check that its weights can be downloaded, or choose "
            f"another tool with --{part}_extractor."
        ) from None
