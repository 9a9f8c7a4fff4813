"""Read tables as 0.1.0 and 0.2.0 did, since a job that one of them stopped is known by its rows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import COLUMNS, REQUIRED, columns_to_fill, read_records
from visp_trl.data.rows import Row, clean_rows, object_names
from visp_trl.data.tables.cells import FormattedValue
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.data.tables.user_split import without_inferred_splits

_RECORD = "_record"


def demo_folder_0_1() -> Path:
    """The demo set of 0.1.0, whose images have no wallpaper."""
    return demo_folder(with_wallpaper=False)


def read_rows_0_1(source: str | Path | None, columns: Mapping[str, str], skip_bad_rows: bool) -> list[Row]:
    """A table's rows, or the demo set's, as 0.1.0 read them."""
    table = source or demo_folder_0_1() / "posts.jsonl"
    records = released_records(lambda: read_table(table, REQUIRED, COLUMNS, columns))
    return with_texts_as_typed(records, lambda: clean_rows(records, REQUIRED, skip_bad_rows=skip_bad_rows))


def read_rows_0_2(
    source: str | Path | None,
    columns: Mapping[str, str],
    skip_bad_rows: bool,
    fields: Collection[str] = (),
    optional_target: bool = False,
) -> list[Row]:
    """A table's rows, or the demo set's, as 0.2.0 read them."""
    table = source or demo_folder() / "posts.jsonl"
    records = released_records(lambda: read_records(table, ("image",), fields, columns))
    filled = [*columns_to_fill(table, records, fields, optional_target), *(set(fields) - {"target"})]
    return clean_rows(records, filled, skip_bad_rows=skip_bad_rows)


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
