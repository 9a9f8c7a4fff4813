"""Read a table, a folder of tables or a Hub data set into rows whose cells are as typed."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from visp_trl.data.tables import user_split
from visp_trl.data.tables.cells import Rows, fold, is_blank
from visp_trl.data.tables.json_files import read_json_table
from visp_trl.data.tables.sheets import Columns, read_delimited, read_workbook
from visp_trl.data.tables.sources import SUFFIXES, folder_tables, is_saved_dataset, refuse_missing
from visp_trl.errors import UserError, did_you_mean
from visp_trl.settings.from_python import IMAGE_ROOT

logger = logging.getLogger(__name__)


@dataclass
class Record:
    """A row as it was read, before it is checked."""

    place: str
    """Where the user finds the row, such as `posts.csv row 7`."""
    folder: Path
    """What the row's paths are relative to."""
    cells: dict[str, Any]
    problem: str | None = None
    """Why the row cannot be used, if that is known already."""


class _Part(NamedTuple):
    """One file, sheet or split of a source."""

    label: str
    folder: Path
    split: str | None
    rows: Rows


def read_table(
    source: str | Path,
    required: Collection[str],
    optional: Collection[str] = (),
    columns: Mapping[str, str] | None = None,
    *,
    has_columns_flag: bool = True,
    expected: Collection[str] = (),
    fields: Collection[str] = (),
    stand_ins: Mapping[str, Collection[str]] | None = None,
) -> list[Record]:
    """Read every non-empty row of a source, with its known columns under our names.

    Args:
        source: A table file, a folder of tables, a `save_to_disk` folder or a Hub data set.
        required: The columns that must exist. Like all known columns, they are found in any letter case.
        optional: The other known columns. With `split` among them, the user's split is inferred.
        columns: The table's title for each of our names, as `--columns` gives it.
        has_columns_flag: Whether an error may suggest `--columns`.
        expected: Columns that may be absent, but help to find the header.
        fields: The columns that a prompt template names, which must exist too.
        stand_ins: For a column that must exist, the known ones with which a table can do without it.

    Returns:
        The records, in the source's order.
    """
    known = {fold(name): name for name in (*required, *optional, *fields)}
    for ours in columns or ():
        if fold(ours) not in known:
            raise UserError(f"--columns names `{ours}`, which is not one of {', '.join(sorted(known.values()))}.")
    columns = {known[fold(ours)]: theirs for ours, theirs in (columns or {}).items()}
    names = {key: name for key, name in known.items() if name not in columns}
    names |= {fold(theirs): ours for ours, theirs in columns.items()}
    needed = [*required, *fields, *columns]
    unmapped = {name: others for name, others in (stand_ins or {}).items() if name not in columns}
    wanted = Columns(names, frozenset(needed), frozenset(expected), unmapped)

    tables: dict[str, list[Record]] = {}
    for part in _parts(source, wanted):
        renamed = _rename(part, names)
        if part.rows and (lacking := sorted(wanted.lacking(renamed.values()), key=needed.index)):
            title = columns.get(lacking[0], lacking[0])
            suggestion = did_you_mean(title, [key for key in renamed if fold(key) not in names])
            why = ", which the prompt template names" if lacking[0] in fields else ""
            raise UserError(
                f"{part.label} has no `{title}` column{why}; it has {', '.join(map(repr, renamed))}.{suggestion} "
                f"Rename the column{f', or map it with --columns {lacking[0]}=NAME' if has_columns_flag else ''}."
            )
        tables[part.label] = _records(part, renamed, names)

    cells = {label: [record.cells for record in records] for label, records in tables.items() if records}
    if not cells:
        raise UserError(f"{source} has no rows.")
    for label in (label for label in tables if label not in cells):
        logger.warning("%s has no rows.", label)
    if "split" in known:
        user_split.infer_split(cells)
        user_split.check_all_or_none_split(cells)
    return [record for records in tables.values() for record in records]


def read_text(path: Path) -> str:
    """Read a user's UTF-8 file, or say what is wrong with it."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel: CSV UTF-8).") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise UserError(f"{path} line {line} has a zero byte, so it is damaged or not UTF-8 text. Save it again.")
    return text


def _parts(source: str | Path, columns: Columns) -> list[_Part]:
    path = Path(source).expanduser()
    if path.is_file():
        return _read_file(path, None, columns)
    if path.is_dir() and not is_saved_dataset(path):
        return [part for file, split in folder_tables(path) for part in _read_file(file, split, columns)]
    refuse_missing(source)
    from visp_trl.data.tables import arrow  # it imports `datasets`, which is slow

    if path.is_dir():
        name, folder, splits = str(path), path.absolute(), arrow.read_saved_dataset(path)
        if (path / IMAGE_ROOT).is_file():
            name, folder = "the data set", Path(read_text(path / IMAGE_ROOT))
    else:
        name, folder, splits = str(source), Path.cwd(), arrow.read_hub(str(source))
    # A lone `train` split is that library's name for "not split".
    is_split = len(splits) > 1 or any(user_split.split_mentioned(split) in ("validation", "test") for split in splits)
    return [_Part(f"{name} ({split})", folder, split if is_split else None, rows) for split, rows in splits.items()]


def _read_file(path: Path, split: str | None, columns: Columns) -> list[_Part]:
    suffix = path.suffix.lower()
    is_imagefolder = path.stem == "metadata" and "image" in columns.names and "file_name" not in columns.names
    if is_imagefolder:
        columns = replace(columns, names={**columns.names, "file_name": "image"})
    if suffix in (".csv", ".tsv", ".txt"):
        rows = read_delimited(path, read_text(path), columns)
    elif suffix == ".xlsx":
        sheets = read_workbook(path, columns)
        if len(sheets) > 1:
            folder = path.absolute().parent
            return [
                _Part(f"{path} ({name})", folder, user_split.split_named(name), rows) for name, rows in sheets.items()
            ]
        (rows,) = sheets.values()
    elif suffix == ".parquet":
        from visp_trl.data.tables import arrow

        rows = arrow.read_parquet(path)
    elif suffix in SUFFIXES:
        rows = read_json_table(path, read_text(path))
    else:
        raise UserError(f"{path} is not a table that can be read ({', '.join(SUFFIXES)}). Save it as CSV UTF-8.")
    if is_imagefolder:
        rows = [(place, _imagefolder_row(row)) for place, row in rows]
    return [_Part(str(path), path.absolute().parent, split, rows)]


def _imagefolder_row(row: dict[str, Any]) -> dict[str, Any]:
    """Take `image` from an `imagefolder`'s `file_name`, and `split` from the image's folder if that names one."""
    titles = set(map(fold, row))
    if "file_name" not in row or "image" in titles:
        return row
    row = {"image" if key == "file_name" else key: cell for key, cell in row.items()}
    split = next((name for name in Path(str(row["image"])).parts[:-1] if fold(name) in user_split.SPLIT_NAMES), None)
    return row | {"split": split} if split and "split" not in titles else row


def _records(part: _Part, renamed: Mapping[str, str], names: Mapping[str, str]) -> list[Record]:
    ids = [name for name in renamed.values() if name in names.values() and name.rpartition("_")[2] == "id"]
    records = []
    for place, row in part.rows:
        cells = {name: row.get(key) for key, name in renamed.items()}
        if all(is_blank(cell) for cell in cells.values()):
            continue
        # A larger float has lost digits, which `int` would make up.
        cells |= {name: int(cell) for name in ids if isinstance(cell := cells[name], float) and _is_exact(cell)}
        if part.split and is_blank(cells.get("split")):
            cells["split"] = part.split
        records.append(Record(f"{part.label} {place}", part.folder, cells))
    return records


def _is_exact(number: float) -> bool:
    return number.is_integer() and abs(number) < 2**53


def _rename(part: _Part, names: Mapping[str, str]) -> dict[str, str]:
    """The name under which each of the part's columns is read, by its title."""
    renamed: dict[str, str] = {}
    for key in dict.fromkeys(key for _, row in part.rows for key in row):
        name = names.get(fold(key), key.strip())
        if fold(key) not in names and name in names.values():  # --columns gave its name to another column
            name = f"original_{name}"
        if name in renamed.values():
            raise UserError(f"{part.label} has two columns that are both read as `{name}`. Rename one.")
        renamed[key] = name
    return renamed
