"""Find the files that a data source stands for, and the splits that their names give."""

import json
import logging
import re
from pathlib import Path

from visp_trl.data.images import is_image_file
from visp_trl.data.tables.user_split import SPLIT_NAMES, split_named
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")
PREPARED_TABLE = "data.jsonl"
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")

# These are listed so that they are refused by name, and their rows are not passed over.
_OTHER_TABLES = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".arrow", ".feather")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_PREPARED_NOTES = ("prepare.json", "dropped.jsonl")
_HUB_NOTES = ("dataset_info.json", "dataset_infos.json")
_SHARD = re.compile(r"-\d{5}(-of-\d{5}(-[0-9a-f]+)?)?$")


def table_files(source: str | Path) -> list[Path]:
    """Every file that `source` is read from. A Hub data set has none."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return [path] if path.is_file() else []
    if is_saved_dataset(path):
        folders = [path, *(state.parent for state in path.glob("*/state.json"))]
        patterns = ("dataset_dict.json", "dataset_info.json", "state.json", "*.arrow")
        return sorted(file for folder in folders for pattern in patterns for file in folder.glob(pattern))
    if _is_prepared(path):
        return [path / PREPARED_TABLE]
    tables = _tables_of(path)
    return [] if all(map(_is_our_output, tables)) and any(map(is_image_file, path.rglob("*"))) else tables


def folder_tables(folder: Path) -> list[tuple[Path, str | None]]:
    """The folder's tables, each with the split that it or its subfolder is named for."""
    files = table_files(folder) or _tables_of(folder)
    if not files:
        raise UserError(f"{folder} holds no table ({', '.join(SUFFIXES)}).")
    if _is_prepared(folder):
        if unread := [file.name for file in _tables_in(folder) if file.name not in (PREPARED_TABLE, *_PREPARED_NOTES)]:
            logger.warning("%s is prepared data: %s is read, and not %s.", folder, PREPARED_TABLE, ", ".join(unread))
        return [(files[0], None)]
    return [(file, _split_of_file(file.relative_to(folder))) for file in files]


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote the folder."""
    return (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )


def refuse_missing(source: str | Path) -> None:
    """Refuse a source that is neither on this disk nor the id of a Hub data set."""
    path = Path(source).expanduser()
    if not (path.is_file() or path.is_dir() or _is_hub_id(str(source))):
        raise UserError(f"{source} does not exist. Give a table, a folder of tables, or a Hub data set as owner/name.")


def _is_hub_id(source: str) -> bool:
    path = Path(source)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source)) and not (path.suffix in SUFFIXES or path.parent.exists())


def _is_prepared(folder: Path) -> bool:
    return (folder / PREPARED_TABLE).is_file() and any((folder / name).is_file() for name in _PREPARED_NOTES)


def _tables_of(folder: Path) -> list[Path]:
    return _tables_under(folder) or _tables_under(folder / "data")  # where a clone of a Hub data set keeps them


def _tables_under(folder: Path) -> list[Path]:
    splits = sorted(child for child in folder.glob("[!.]*/") if split_named(child.name))
    return [file for place in (folder, *splits) for file in _tables_in(place)]


def _tables_in(folder: Path) -> list[Path]:
    files = sorted(folder.glob("[!.~]*"))
    tables = [file for file in files if _is_table(file) and not file.is_dir()]
    images = {name for file in files if is_image_file(file) for name in (file.name, file.stem)}
    # Photo tools write a.json, a.jpg.json or a.jpg.more.json beside a.jpg, and metadata.json for the album.
    sidecars = {
        file for file in tables if file.suffix.lower() == ".json" and images & {file.stem, Path(file.stem).stem}
    }
    return [file for file in tables if file not in sidecars and not (sidecars and _is_album_note(file))]


def _is_album_note(file: Path) -> bool:
    return file.name == "metadata.json" and b'"title"' in file.read_bytes()[:32]


def _is_our_output(file: Path) -> bool:
    """Whether `visp generate` or `visp score` wrote the file."""
    try:
        with file.open("rb") as lines:
            first = json.loads(lines.readline(1 << 20))
    except (OSError, ValueError, RecursionError):
        return False
    return (
        isinstance(first, dict) and list(first)[:2] in (["id", "prediction"], ["id", "score"]) and "image" not in first
    )


def _is_table(file: Path) -> bool:
    suffix = file.suffix.lower()
    if suffix in _COMPRESSED:
        return _is_table(file.with_suffix(""))
    if suffix == ".txt":
        return file.stem.casefold() in SPLIT_NAMES
    return suffix in (*SUFFIXES, *_OTHER_TABLES) and file.name not in _HUB_NOTES


def _split_of_file(file: Path) -> str | None:
    return SPLIT_NAMES.get(file.parent.name.casefold()) or SPLIT_NAMES.get(_SHARD.sub("", file.stem.casefold()))
