"""The detector's data: an image, a text, and whether the two are sarcastic."""

import logging
import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from visp_trl.data.demo import demo_folder
from visp_trl.data.images import image_problem, list_images
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.rows import Row, clean_rows, image_path
from visp_trl.data.splits import Splits, split_rows
from visp_trl.data.tables.cells import id_key, is_blank
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.settings.schema import DIPSettings, RunSettings

logger = logging.getLogger(__name__)

_SARCASM = "(sarcastic|sarcasm|sarc|ironic|irony)"
_LABELS = {
    1: re.compile(rf"1(\.0+)?|true|t|yes|y|(is)?{_SARCASM}"),
    0: re.compile(rf"0(\.0+)?|false|f|no|n|plain|literal|sincere|(not|non|no|un){_SARCASM}"),
}
_COLUMNS = ("text", "label"), ("id", "split", "image", "image_id")


def load_labelled(settings: RunSettings, held_out: Iterable[Row] = ()) -> Splits:
    """Load and split the detector's data.

    Args:
        settings: Their `reward_data` is a table or MMSD2.0's folder, and by default the demo set.
        held_out: Posts whose pictures are never borrowed, like those of the table's own validation and test posts.

    Returns:
        Rows of `id`, `image`, `text`, `label` and `borrowed`.
    """
    source, images = settings.reward_data or demo_folder() / "labelled.jsonl", settings.reward_images
    records = read_labelled(source, images)
    missing = without_image(records)
    if missing and settings.dip.borrow_missing_images:
        folder = lending_folder(missing, images)
        for record in missing:
            record.cells.update(image=None, borrowed=True)
    elif missing and not settings.skip_bad_rows:
        raise UserError(
            f"{len(missing)} of {len(records)} posts in {source} have no image, the first being {missing[0].place} "
            f"({missing[0].cells['image']}). Point --reward_images at the full set, or pass "
            "--dip_borrow_missing_images to lend each a random image from that folder."
        )
    rows = split_rows(labelled_rows(records, settings.skip_bad_rows), settings.seed, "of the detector's training posts")
    if borrowers := [row for row in rows if not row["image"]]:
        never_lent = ExampleHashes.of([*held_out, *(row for row in rows if row["split"] != "train")])
        _lend(borrowers, folder, never_lent, settings.seed)
        logger.warning(
            "%d of the detector's %d posts have no image and borrow a random one.", len(borrowers), len(rows)
        )
    return Splits.of(rows)


def tunes_detector(settings: DIPSettings) -> bool:
    """Whether its validation split changes the detector that is saved."""
    return bool(settings.calibrate or settings.metric_for_best_model)


def read_labelled(source: str | Path, images: str | Path | None) -> list[Record]:
    """The table's records, each with the path at which its image should be."""
    if images is not None and not Path(images).is_dir():
        raise UserError(f"--reward_images {images} is not a folder.")
    records = read_table(source, *_COLUMNS, has_columns_flag=False)
    for record in records:
        _locate_image(record, source, images)
    return records


def labelled_rows(records: Sequence[Record], skip_bad_rows: bool = False) -> list[Row]:
    """Check the records, and read each label as 1 or 0."""
    return clean_rows(records, ("text", "label"), skip_bad_rows=skip_bad_rows, finish=_read_label)


def without_image(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if not Path(record.cells["image"]).is_file()]


def lending_folder(missing: Sequence[Record], images: str | Path | None) -> Path:
    """The folder from which the `missing` records borrow pictures."""
    return Path(images or Path(missing[0].cells["image"]).parent).absolute()


def usable_images(folder: Path) -> list[str]:
    return [path for path in list_images(folder) if not image_problem(path)] if folder.is_dir() else []


def read_texts(source: str | Path) -> list[Record]:
    """The table's records with no image."""
    records = read_table(source, *_COLUMNS, has_columns_flag=False)
    for record in records:
        record.cells.pop("image", None)
        if "image_id" in record.cells:
            record.cells["id"] = record.cells.pop("image_id")
    return records


def sarcastic_training(rows: Sequence[Row]) -> list[Row]:
    """The sarcastic rows of a table's training split, or of all of it if it has no split."""
    return [row for row in rows if row["label"] and row.get("split", "train") == "train"]


def without_posts(labelled: Sequence[Row], posts: Iterable[Row]) -> list[Row]:
    """The labelled rows that are no copy of any of `posts`. A short text counts too, as a detector would learn it."""
    posts = list(posts)
    texts = {text_key(post["text"]) for post in posts if post.get("text")}
    is_copy = ExampleHashes.of(posts).match(labelled)
    return [row for at, row in enumerate(labelled) if not (is_copy[at] or text_key(row["text"]) in texts)]


def _locate_image(record: Record, source: str | Path, images: str | Path | None) -> None:
    cells = record.cells
    folder = Path(images or record.folder).absolute()
    if "image" not in cells:
        if "image_id" not in cells:
            raise UserError(f"{source} has no `image` column, nor MMSD2.0's `image_id`.")
        cells["id"] = id_key(cells.pop("image_id"))
        cells["image"] = f"{cells['id']}.jpg"
        folder = folder if images else folder / "dataset_image"
    name = "(no image)" if is_blank(cells["image"]) else str(cells["image"])
    cells.update(image=image_path(folder, name), borrowed=str(cells.get("borrowed")).casefold() == "true")


def _lend(rows: Sequence[Row], folder: Path, held_out: ExampleHashes, seed: int) -> None:
    # A blank picture would teach the detector that having a picture is the label.
    paths = usable_images(folder)
    pool = [path for path, is_held_out in zip(paths, held_out.shows(paths), strict=True) if not is_held_out]
    if not pool:
        beside = ", beside those of held-out posts" if paths else ""
        raise UserError(f"{folder} holds no image to borrow{beside}. Point --reward_images at the folder of images.")
    choice = random.Random(seed).choice
    for row in rows:
        row["image"] = choice(pool)


def _read_label(row: Row) -> None:
    spelt = re.sub(r"(?<=[a-z])[\s_-]+", "", str(row["label"]).strip().casefold())
    label = next((label for label, spellings in _LABELS.items() if spellings.fullmatch(spelt)), None)
    if label is None:
        raise UserError(f"label {row['label']!r} is neither sarcastic (1, yes, true) nor plain (0, no, not sarcastic)")
    row["label"] = label
