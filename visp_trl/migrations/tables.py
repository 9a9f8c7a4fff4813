"""Read tables as 0.1.0 and 0.2.0 did, since a job that one of them stopped is known by its rows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import COLUMNS, REQUIRED, columns_to_fill, prompt_fields, read_records
from visp_trl.data.rows import Row, clean_rows, object_names
from visp_trl.data.tables.cells import FormattedValue
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.data.tables.user_split import without_inferred_splits
from visp_trl.settings.baselines import BaselineSettings
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import RunSettings

JobSettings = RunSettings | BaselineSettings

_RECORD = "_record"


def read_rows_0_1(settings: JobSettings) -> list[Row]:
    """The rows of a job's table as 0.1.0 read them, or those of its demo set, whose images had no wallpaper."""
    table = settings.data or demo_folder(with_wallpaper=False) / "posts.jsonl"
    records = released_records(lambda: read_table(table, REQUIRED, COLUMNS, column_map(settings.columns)))
    return with_texts_as_typed(records, lambda: clean_rows(records, REQUIRED, skip_bad_rows=settings.skip_bad_rows))


def read_rows_0_2(settings: JobSettings) -> list[Row]:
    """The rows of a job's table, or of the demo set, as 0.2.0 read them."""
    table, fields = settings.data or demo_folder() / "posts.jsonl", prompt_fields(settings)
    records = released_records(lambda: read_records(table, ("image",), fields, column_map(settings.columns)))
    filled = columns_to_fill(table, records, fields, isinstance(settings, RunSettings) and settings.optional_target)
    return clean_rows(records, [*filled, *(set(fields) - {"target"})], skip_bad_rows=settings.skip_bad_rows)


def released_records(read: Callable[[], Sequence[Record]]) -> list[Record]:
    """What `read` gave in both releases: no split is inferred, cells have no format, and `objects` has no repeats."""
    with without_inferred_splits():
        records = read()
    return [
        replace(record, cells={name: _released_cell(name, cell) for name, cell in record.cells.items()})
        for record in records
    ]


def with_texts_as_typed(records: Sequence[Record], clean: Callable[[], list[Row]]) -> list[Row]:
    """The rows that `clean` makes of the records, with the non-breaking and invisible characters that 0.1.0 kept."""
    for index, record in enumerate(records):
        record.cells[_RECORD] = index
    rows = clean()
    for row in rows:
        cells = records[row.pop(_RECORD)].cells
        row |= {name: str(cells[name]).strip() for name in ("target", "text", "ocr", "caption") if cells.get(name)}
    return rows


def fill_rated_texts(items: Mapping[str, Row], sheet: Path) -> None:
    """Give the `items` of a rating sheet's key their texts from the `sheet`, since format 1 may hold only ids."""
    if any("text" not in entry for entry in items.values()):
        for record in read_table(sheet, ("item", "comment"), has_columns_flag=False):
            items.get(record.cells["item"], {})["text"] = record.cells["comment"]


def _released_cell(name: str, cell: object) -> object:
    if isinstance(cell, FormattedValue):
        cell = str(int(cell.value) if isinstance(cell.value, float) and cell.value.is_integer() else cell.value)
    if name == "objects" and isinstance(cell, str):
        cell = object_names(cell)
    if name == "objects" and isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return list(dict.fromkeys(item.strip() for item in cell if item.strip()))
    return cell
