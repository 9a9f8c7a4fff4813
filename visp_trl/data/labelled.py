"""The detector's data: an image, a text, and whether the two are sarcastic."""

import logging
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from visp_trl.data.images import image_problem, list_images
from visp_trl.data.rows import Row, clean_rows
from visp_trl.data.splits import by_split
from visp_trl.data.tables import Record, is_blank, read_table
from visp_trl.data.text import text_key
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)

_LABELS = dict.fromkeys(("1", "1.0", "true", "yes", "sarcastic"), 1)
_LABELS |= dict.fromkeys(("0", "0.0", "false", "no", "plain"), 0)


def load_labelled(
    source: str | Path,
    images: str | Path | None = None,
    *,
    seed: int = 42,
    borrow_missing_images: bool = False,
    skip_bad_rows: bool = False,
) -> Any:
    """A `DatasetDict` of `id`, `image`, `text`, `label` and `borrowed`, from a table or MMSD2.0's folder."""
    if images is not None and not Path(images).is_dir():
        raise UserError(f"--reward_images {images} is not a folder.")
    records = read_table(source, ("text", "label"), ("id", "split", "image", "image_id"))
    for record in records:
        _locate_image(record, source, images)
    missing = [record for record in records if not Path(record.cells["image"]).is_file()]
    if missing and borrow_missing_images:
        _borrow(missing, Path(images or Path(missing[0].cells["image"]).parent), seed)
        logger.warning(
            "%d of the detector's %d posts have no image and borrow a random one.", len(missing), len(records)
        )
    elif missing and not skip_bad_rows:
        raise UserError(
            f"{len(missing)} of {len(records)} posts in {source} have no image, the first being {missing[0].place} "
            f"({missing[0].cells['image']}). Point --reward_images at the full set, or pass "
            "--dip_borrow_missing_images to lend each a random image from that folder."
        )
    return by_split(clean_rows(records, ("text", "label"), skip_bad_rows=skip_bad_rows, finish=_read_label), seed)


def read_sarcastic_texts(source: str | Path) -> list[Row]:
    """The sarcastic rows of such a table's training split, or of all of it if it has no split. No image is read."""
    records = read_table(source, ("text", "label"), ("id", "split", "image", "image_id"))
    for record in records:
        record.cells.pop("image", None)
        if "image_id" in record.cells:
            record.cells["id"] = record.cells.pop("image_id")
    rows = clean_rows(records, ("text", "label"), finish=_read_label)
    return [row for row in rows if row["label"] and row.get("split", "train") == "train"]


def without_posts(labelled: Any, posts: Iterable[Row]) -> Any:
    is_post = matcher(posts)
    return labelled.select([index for index, row in enumerate(labelled) if not is_post(row)])


def matcher(posts: Iterable[Row]) -> Callable[[Row], bool]:
    """Whether a row is one of `posts`, by id, by image file or by text."""
    ids, files, texts = set(), set(), set()
    for post in posts:
        ids |= {post["id"], Path(post["image"]).stem, *(post.get("source_ids") or ())}
        files.add(post["image"])
        texts.add(text_key(post["text"]))
    ids = {name for name in ids if not name.startswith("row-")}  # made-up ids are only row numbers
    return lambda row: (
        row["id"] in ids or text_key(row["text"]) in texts or (row.get("image") in files and not row["borrowed"])
    )


def _locate_image(record: Record, source: str | Path, images: str | Path | None) -> None:
    cells = record.cells
    folder = Path(images or record.folder).absolute()
    if "image" not in cells:
        if "image_id" not in cells:
            raise UserError(f"{source} has no `image` column, nor MMSD2.0's `image_id`.")
        cells["id"] = str(cells.pop("image_id")).strip()
        cells["image"] = f"{cells['id']}.jpg"
        folder = folder if images else folder / "dataset_image"
    name = "(no image)" if is_blank(cells["image"]) else str(cells["image"]).strip().replace("\\", "/")
    cells.update(image=str(folder / name), borrowed=str(cells.get("borrowed")).casefold() == "true")


def _borrow(records: list[Record], folder: Path, seed: int) -> None:
    # A blank picture would teach the detector that having a picture is the label.
    pool = [path for path in list_images(folder.absolute()) if not image_problem(path)] if folder.is_dir() else []
    if not pool:
        raise UserError(f"{folder} holds no image to borrow. Point --reward_images at the folder of images.")
    choice = random.Random(seed).choice
    for record in records:
        record.cells.update(image=choice(pool), borrowed=True)


def _read_label(row: Row) -> None:
    label = str(row["label"]).strip().casefold()
    if label not in _LABELS:
        raise UserError(f"label {row['label']!r} is not 1 (sarcastic) or 0 (plain)")
    row["label"] = _LABELS[label]
