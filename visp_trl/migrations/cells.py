"""Cells as releases up to 0.2.0 read them, since a run that one of those stopped is known by its rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from visp_trl.data.rows import object_names
from visp_trl.data.tables.cells import FormattedValue
from visp_trl.data.tables.reading import Record


def as_released(records: Sequence[Record]) -> list[Record]:
    """Copies in which a workbook's cells have no format, and `objects` names nothing twice."""
    return [
        replace(record, cells={name: _released_cell(name, cell) for name, cell in record.cells.items()})
        for record in records
    ]


def _released_cell(name: str, cell: Any) -> Any:
    if isinstance(cell, FormattedValue):
        cell = str(int(cell.value) if isinstance(cell.value, float) and cell.value.is_integer() else cell.value)
    if name == "objects" and isinstance(cell, str):
        cell = object_names(cell)
    if name == "objects" and isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        return list(dict.fromkeys(item.strip() for item in cell if item.strip()))
    return cell
