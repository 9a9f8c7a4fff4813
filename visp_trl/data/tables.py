"""Read a table, a folder of tables or a Hub data set into rows whose cells are as typed."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from visp_trl.data.stored_images import store_image_cells
from visp_trl.errors import UserError, did_you_mean, first_line

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {name: name for name in SPLITS} | dict.fromkeys(("val", "valid", "dev"), "validation")
PREPARED_TABLE = "data.jsonl"
MAX_CELL_LENGTH = 100_000

_DELIMITED = (".csv", ".tsv", ".txt")
_TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 30


@dataclass
class Record:
    place: str
    """Where the user finds the row, such as `posts.csv row 7`."""
    folder: Path
    """What the row's paths are relative to."""
    cells: dict[str, Any]


def read_table(
    source: str | Path,
    required: Collection[str],
    optional: Collection[str] = (),
    columns: Mapping[str, str] | None = None,
) -> list[Record]:
    """Every non-empty row. Known columns are found in any letter case; `columns` maps our names to the table's."""
    known = {*required, *optional}
    for ours in columns or {}:
        if ours not in known:
            raise UserError(f"--columns names `{ours}`, which is not one of {', '.join(sorted(known))}.")
    mapped = {_fold(theirs): ours for ours, theirs in (columns or {}).items()}
    names = {name: name for name in known - set(mapped.values())} | mapped

    records: list[Record] = []
    for label, folder, split, rows in _parts(source, names):
        header = list(dict.fromkeys(key for _, row in rows for key in row))
        renamed = _rename(label, header, names, known)
        needed = [name for name in (*required, *mapped.values()) if name not in renamed.values()]
        if rows and needed:
            name = (columns or {}).get(needed[0], needed[0])
            raise UserError(
                f"{label} has no `{name}` column; it has {', '.join(map(repr, header))}.{did_you_mean(name, header)} "
                f"Rename the column, or map it with --columns {needed[0]}=NAME."
            )
        for place, row in rows:
            cells = {name: row.get(key) for key, name in renamed.items()}
            if all(is_blank(cell) for cell in cells.values()):
                continue
            if split and is_blank(cells.get("split")):
                cells["split"] = split
            records.append(Record(f"{label} {place}", folder, cells))
    if not records:
        raise UserError(f"{source} has no rows.")
    return records


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel: CSV UTF-8).") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


Rows = list[tuple[str, dict[str, Any]]]


def _parts(source: str | Path, names: Collection[str]) -> Iterator[tuple[str, Path, str | None, Rows]]:
    path = Path(source).expanduser()
    if path.is_file():
        yield str(path), path.absolute().parent, None, _read_file(path, names)
    elif path.is_dir():
        for file in _tables_in(path):
            yield str(file), file.absolute().parent, _split_in_name(file), _read_file(file, names)
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) and not (path.suffix in _TABLES or path.parent.exists()):
        yield from _read_hub(str(source))
    else:
        raise UserError(f"{source} does not exist. Give a table, a folder of tables, or a Hub data set as owner/name.")


def _tables_in(folder: Path) -> list[Path]:
    if (folder / PREPARED_TABLE).is_file():
        return [folder / PREPARED_TABLE]
    files = sorted(file for file in folder.iterdir() if file.suffix.lower() in _TABLES and file.name[0] not in ".~")
    if not files:
        raise UserError(f"{folder} holds no table ({', '.join(_TABLES)}).")
    return files


def _split_in_name(file: Path) -> str | None:
    return next((SPLIT_NAMES[word] for word in re.findall("[a-z]+", file.stem.lower()) if word in SPLIT_NAMES), None)


def _fold(name: str) -> str:
    return name.strip().casefold()


def _rename(label: str, header: list[str], names: Mapping[str, str], known: set[str]) -> dict[str, str]:
    renamed: dict[str, str] = {}
    for key in header:
        name = names.get(_fold(key), key.strip())
        if _fold(key) not in names and name in known:  # --columns gave its name to another column
            name = f"original_{name}"
        if name in renamed.values():
            raise UserError(f"{label} has two columns that are both read as `{name}`. Rename one.")
        renamed[key] = name
    return renamed


def _read_file(path: Path, names: Collection[str]) -> Rows:
    suffix = path.suffix.lower()
    if suffix in _DELIMITED:
        return _read_delimited(path, read_text(path), names)
    if suffix == ".xlsx":
        return _read_delimited(path, _worksheet_as_csv(path), names)
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in _TABLES:
        return _read_json(path)
    raise UserError(f"{path} is not a table that can be read ({', '.join(_TABLES)}, .xlsx). Save it as CSV UTF-8.")


def _worksheet_as_csv(path: Path) -> str:
    try:
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own types
        raise UserError(f"{path} is not a readable workbook: {first_line(error)}. Save it as CSV UTF-8.") from None
    used = {name: sheet for name, sheet in sheets.items() if not sheet.empty}
    if len(used) > 1:
        raise UserError(f"{path} has several sheets ({', '.join(used)}). Save the one with the table by itself.")
    return "".join(sheet.to_csv(index=False, header=False, lineterminator="\n") for sheet in used.values())


def _read_delimited(path: Path, text: str, names: Collection[str]) -> Rows:
    lines = text.split("\n")

    def known_names(line: str) -> int:
        return len({_fold(cell.strip(" \"'")) for cell in re.split(f"[{_SEPARATORS}]", line)} & set(names))

    top = [number for number, line in enumerate(lines[:_MAX_TITLE_LINES]) if line.strip()]
    if not top:
        return []
    start = max(top, key=lambda number: known_names(lines[number]))
    try:
        # The Python engine is strict about quotes, where the C engine would change the text silently.
        frame = pd.read_csv(
            io.StringIO("\n".join(lines[start:])),
            sep=max(_SEPARATORS, key=lines[start].count),
            engine="python",
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except (pd.errors.ParserError, csv.Error) as error:
        if "field limit" in str(error):
            raise UserError(f"{path} has a cell over {MAX_CELL_LENGTH:,} characters, or an unclosed quote.") from None
        cause = re.sub(r"line (\d+)", lambda match: f"row {int(match[1]) + start}", first_line(error))
        raise UserError(
            f"{path} is not a well-formed table: {cause}. Put a cell that holds the separator or a quote in "
            'double quotes, and write its own quotes twice ("").'
        ) from None
    header, *body = [[cell if isinstance(cell, str) else "" for cell in row] for row in frame.to_numpy().tolist()]
    titles = [title.strip() or f"column_{index + 1}" for index, title in enumerate(header)]
    if repeated := [title for title in titles if titles.count(title) > 1]:
        raise UserError(f"{path} has two columns named `{repeated[0]}`. Rename one.")
    used = [index for index, title in enumerate(header) if title.strip() or any(row[index].strip() for row in body)]
    return [
        (f"row {number}", {titles[index]: row[index] for index in used})
        for number, row in enumerate(body, start + 2)
        if row != header
    ]


def _read_json(path: Path) -> Rows:
    text = read_text(path)
    if text.lstrip().startswith("["):
        items = [(f"item {number}", item) for number, item in enumerate(_parse_json(text, path, 1), 1)]
    else:
        lines = enumerate(text.split("\n"), 1)
        items = [(f"line {number}", _parse_json(line, path, number)) for number, line in lines if line.strip()]
    for place, item in items:
        if not isinstance(item, dict):
            raise UserError(f"{path} {place} is not an object with one key for each column.")
    return items


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        # Python's own exporters write NaN for a missing value.
        return json.loads(text, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path} line {line + error.lineno - 1} is not valid JSON: {error.msg}. "
            "Write one object a line, or one list of objects."
        ) from None


def _read_parquet(path: Path) -> Rows:
    import pyarrow
    from datasets import Dataset

    try:
        return _dataset_rows(Dataset.from_parquet(str(path)))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def _read_hub(name: str) -> Iterator[tuple[str, Path, str | None, Rows]]:
    from datasets import load_dataset

    try:
        splits = load_dataset(name)
    except Exception as error:  # the client raises many types for a missing or refused data set
        raise UserError(f"{name} is not a local path, and the Hub did not give it: {first_line(error)}") from None
    for split, dataset in splits.items():
        # A lone `train` split is the Hub's name for "not split".
        yield f"{name} ({split})", Path.cwd(), split if len(splits) > 1 else None, _dataset_rows(dataset)


def _dataset_rows(dataset: Any) -> Rows:
    return [(f"row {number}", row) for number, row in enumerate(store_image_cells(dataset), 1)]
