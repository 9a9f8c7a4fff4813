"""Fill in what a prompt needs from images, cached by image content and extractor."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image
from tqdm.auto import tqdm

from visp_trl.context.specs import ExtractorSpec, check_usable, shareable
from visp_trl.data.images import ImageLike, load_image, pixel_digest
from visp_trl.data.leaks.answers import without_answer_leakage
from visp_trl.data.rows import Row, images_of
from visp_trl.data.task import Task
from visp_trl.errors import UserError, first_line
from visp_trl.storage import cache_dir, digest, file_digest, write_json

if TYPE_CHECKING:
    import torch

    from visp_trl.context.backends import Extractor

logger = logging.getLogger(__name__)

_BATCH_SIZE, _PIXELS_PER_BATCH = 8, 8_000_000
_FEW_IMAGES = 32


def fill_context(
    rows: Sequence[Row],
    extractors: Mapping[str, str],
    device: "torch.device | None" = None,
    *,
    task: Task | None,
    keep: bool = True,
) -> list[Row]:
    """Fill in the image context that the rows lack. A part that is None is extracted, and an empty one stays empty.

    Args:
        rows: The examples. What is read from a row's images is joined, and a row with none gets an empty part.
        extractors: The `TOOL[:WEIGHTS]` for each part to fill: "ocr", "caption" or "objects".
        device: Where the extractors run. By default the GPU, if there is one.
        task: The task whose prompts the rows will make. If it hides answers, a part that holds its row's reference
            completion is emptied, whether it was extracted or came with the row. None leaves every part whole.
        keep: Cache the results on disk. Pass False for images that should leave no trace.

    Returns:
        Copies of the rows. Beside each extracted part, `PART_extractor` names its tool.
    """
    filled = [dict(row) for row in rows]
    for part, spec in extractors.items():
        if missing := [row for row in filled if row.get(part) is None]:
            images = [image for row in missing for image in images_of(row)]
            values = iter(extract(part, spec, images, device, keep=keep))
            for row in missing:
                found = [next(values) for _ in images_of(row)]
                value = list(chain.from_iterable(found)) if part == "objects" else "\n".join(filter(None, found))
                row.update({part: value, f"{part}_extractor": shareable(spec)})
    return without_answer_leakage(filled) if task and task.hides_answers else filled


def extract(
    part: str, spec: str, images: Sequence[ImageLike], device: "torch.device | None" = None, *, keep: bool = True
) -> list[Any]:
    """Extract one part from each image, or read it from the cache. The arguments are as for `fill_context`.

    Each result is cached as soon as its batch ends, so a killed extraction goes on from there.
    """
    folder = cache_dir("context", f"{part}-{_identity(spec)}")
    files = [folder / f"{_content_digest(image)}.json" for image in images]
    values = {file: _cached(file, part) for file in files}
    to_do = {file: image for file, image in zip(files, images, strict=True) if values[file] is None}
    if to_do:
        extractor = _build(part, spec, _identity(spec), device)
        # A table that is written in parts would repeat this line for each.
        level = logging.INFO if len(to_do) > _FEW_IMAGES else logging.DEBUG
        logger.log(level, "Reading `%s` from %d images with %s.", part, len(to_do), spec)
        found = chain.from_iterable(map(extractor, _batches(to_do.values())))
        for file, value in zip(tqdm(to_do, desc=f"Extracting {part}", delay=2, leave=False), found, strict=True):
            if keep:
                write_json(file, value)
            values[file] = value
    return [values[file] for file in files]


def _batches(images: Iterable[ImageLike]) -> Iterator[list[Image.Image]]:
    """Load the images in batches, smaller for large photos, since a tool holds a whole batch at full size."""
    batch = []
    for image in images:
        batch.append(load_image(image))
        if len(batch) == _BATCH_SIZE or sum(loaded.width * loaded.height for loaded in batch) >= _PIXELS_PER_BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def _cached(file: Path, part: str) -> str | list[str] | None:
    """None if the entry is missing or damaged."""
    try:
        value = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, list if part == "objects" else str) else None


def _content_digest(image: ImageLike) -> str:
    if isinstance(image, Image.Image):
        return pixel_digest(load_image(image))
    return file_digest(Path(image))


def _identity(spec: str) -> str:
    """A digest of the extractor, which changes when its local weights do."""
    weights = Path(ExtractorSpec.parse(spec).weights or "\0")
    files = sorted(weights.iterdir()) if weights.is_dir() else [weights]
    return digest(spec, [file_digest(file) for file in files if file.is_file()])


@lru_cache(maxsize=3)
def _build(part: str, spec: str, identity: str, device: "torch.device | None") -> "Extractor":
    check_usable(part, spec)
    # Imported here, so that rows which need no extraction need no torch.
    from visp_trl.context import backends
    from visp_trl.runtime import default_device

    name, weights, prompt = ExtractorSpec.parse(spec)
    options = {"prompt": prompt} if prompt else {}
    try:
        return getattr(backends, name)(weights or None, device or default_device(), **options)
    except (OSError, ImportError, RuntimeError) as error:
        raise UserError(
            f"{name} could not start: {first_line(error)}. Check that its weights can be downloaded, or choose "
            f"another tool with --{part}_extractor."
        ) from None
