"""Read a folder of photos as a table of `id`, `image` and perhaps `split`."""

import logging
import os
import shutil
from collections import Counter
from pathlib import Path

from visp_trl.data.images import is_image_file
from visp_trl.data.tables.reading import Record
from visp_trl.data.tables.sources import table_files
from visp_trl.data.tables.user_split import SPLIT_NAMES, infer_split
from visp_trl.errors import UserError
from visp_trl.storage import atomic, cache_dir, file_digest

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5


def is_photo_folder(source: str | Path) -> bool:
    """Whether `source` is a folder with images and no table."""
    folder = Path(source).expanduser()
    return folder.is_dir() and not table_files(folder) and any(map(is_image_file, _files(folder)))


def read_photos(source: str | Path) -> list[Record]:
    """A record for each photo. Its id is its file's name, or its path in the folder where several have that name."""
    folder = Path(source).expanduser()
    files = _files(folder)
    photos = list(filter(is_image_file, files))
    if others := [file for file in files if not is_image_file(file)]:
        logger.warning("%d files in %s are not images, and are not read: %s", len(others), folder, _listed(others))
    splits = {photo: SPLIT_NAMES.get(photo.parts[0].casefold()) for photo in photos}
    if any(splits.values()) and (unsplit := [photo for photo in photos if not splits[photo]]):
        raise UserError(
            f"{folder} has a subfolder for a split, and {len(unsplit)} photos in none: {_listed(unsplit)}. "
            "Move them into train/, validation/ or test/."
        )
    names = Counter(photo.name.strip() for photo in photos)
    records = []
    for photo in photos:
        name = photo.name if names[photo.name.strip()] == 1 else _as_cell(photo)
        cells = {"id": _printable(name), "image": _as_cell(photo)} | ({"split": splits[photo]} if splits[photo] else {})
        records.append(Record(_printable(str(folder / photo)), folder.absolute(), cells))
    infer_split({str(folder): [record.cells for record in records]})
    for record, photo in zip(records, photos, strict=True):
        path = str(folder.absolute() / photo)
        if _printable(path) != path or "\\" in photo.as_posix():
            record.cells["image"] = _copy_with_plain_name(Path(path))
    return records


def _as_cell(photo: Path) -> str:
    """The path as a cell, which keeps a space at the start of the name from being trimmed."""
    path = photo.as_posix()
    return path if path == path.lstrip() else f"./{path}"


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _copy_with_plain_name(photo: Path) -> str:
    """Copy a photo whose path no cell can hold, as it is not UTF-8 or has a backslash, to the cache."""
    copy = cache_dir("images") / f"{file_digest(photo)}{photo.suffix}"
    with atomic(copy) as scratch:
        shutil.copyfile(photo, scratch)
    return str(copy)


def _files(folder: Path) -> list[Path]:
    """The visible files under the folder, relative to it. A direct subfolder may be a link."""
    found = [path for child in folder.iterdir() for path in (child.rglob("*") if child.is_dir() else [child])]
    files = (path.relative_to(folder) for path in found if not path.is_dir())
    return sorted(file for file in files if not any(part.startswith((".", "__MACOSX")) for part in file.parts))


def _listed(files: list[Path]) -> str:
    return ", ".join(map(str, files[:_NAMES_SHOWN])) + (", ..." if len(files) > _NAMES_SHOWN else "")
