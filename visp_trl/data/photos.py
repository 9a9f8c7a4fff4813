"""A folder of photos, read as a table of `id`, `image` and perhaps `split`."""

import logging
from collections import Counter
from pathlib import Path

from visp_trl.data.images import SUFFIXES
from visp_trl.data.table_sources import SPLIT_NAMES, table_files
from visp_trl.data.tables import Record
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5


def is_photo_folder(source: str | Path) -> bool:
    """A folder with a table stands for the table."""
    folder = Path(source).expanduser()
    return folder.is_dir() and not table_files(folder) and any(map(_is_photo, _files(folder)))


def read_photos(source: str | Path) -> list[Record]:
    """A photo's id is its file's name, or its path in the folder where several have that name."""
    folder = Path(source).expanduser()
    files = _files(folder)
    photos = list(filter(_is_photo, files))
    if others := [file for file in files if not _is_photo(file)]:
        logger.warning("%d files in %s are no pictures, and are not read: %s", len(others), folder, _listed(others))
    splits = {photo: SPLIT_NAMES.get(photo.parts[0].casefold()) for photo in photos}
    if any(splits.values()) and (unsplit := [photo for photo in photos if not splits[photo]]):
        raise UserError(
            f"{folder} has a subfolder for a split, and {len(unsplit)} photos in none: {_listed(unsplit)}. "
            "Move them into train/, validation/ or test/."
        )
    names = Counter(photo.name for photo in photos)
    return [
        Record(
            str(folder / photo),
            folder.absolute(),
            {"id": photo.name if names[photo.name] == 1 else photo.as_posix(), "image": photo.as_posix()}
            | ({"split": splits[photo]} if splits[photo] else {}),
        )
        for photo in photos
    ]


def _files(folder: Path) -> list[Path]:
    """Relative to the folder, without hidden ones. A subfolder of its own may be a link."""
    found = [path for child in folder.iterdir() for path in (child.rglob("*") if child.is_dir() else [child])]
    files = (path.relative_to(folder) for path in found if not path.is_dir())
    return sorted(file for file in files if not any(part.startswith((".", "__MACOSX")) for part in file.parts))


def _is_photo(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def _listed(files: list[Path]) -> str:
    return ", ".join(map(str, files[:_NAMES_SHOWN])) + (", ..." if len(files) > _NAMES_SHOWN else "")
