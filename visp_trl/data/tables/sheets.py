"""Read tables that are a grid under a header: CSV, TSV and workbooks."""

import csv
import io
import logging
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visp_trl.data.tables.cells import MAX_CELL_LENGTH, FormattedValue, Rows, SpreadsheetError, fold, is_blank, trimmed
from visp_trl.data.tables.user_split import split_named
from visp_trl.errors import UserError, first_line

logger = logging.getLogger(__name__)

Grid = list[list[str]]

_SEPARATORS = ",;\t|"
_ERROR_CODES = {"#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A", "#SPILL!", "#CALC!", "#ERROR!"}
_MAX_TITLE_CELLS = 2
_HOW_TO_QUOTE = 'Put a cell that holds the separator or a quote in double quotes, and write its own quotes twice ("").'


@dataclass(frozen=True)
class Columns:
    """The columns that a reader looks for, by which it finds the header."""

    names: Mapping[str, str]
    """Our name for each folded title."""
    required: frozenset[str]
    expected: frozenset[str] = frozenset()
    """Columns that may be absent, but mark the header where they are not."""

    stand_ins: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For a required column, those with which a table can do without it."""

    def lacking(self, found: Collection[str]) -> set[str]:
        """The required columns that are not among those `found`, and have no stand-in there."""
        return {name for name in self.required if {name, *self.stand_ins.get(name, ())}.isdisjoint(found)}

    def found_in(self, titles: Iterable[str]) -> set[str]:
        return {self.names[name] for name in map(fold, titles) if name in self.names}

    def header_index(self, rows: Iterable[Sequence[str]]) -> int:
        """The index of the header: the first row with most of the wanted columns, or the likeliest, for an error."""
        best, most = 0, (0, 0, False)
        wanted = self.required.union(self.expected, *(self.stand_ins.get(name, ()) for name in self.required))
        for index, row in enumerate(rows):
            found = self.found_in(row)
            if found and found >= self.required | self.expected:
                return index
            fit = 0 if self.lacking(found) else len(found & wanted)
            if (score := (fit, 0 if fit else len(found), not all(map(is_blank, row)))) > most:
                best, most = index, score
        return best


def read_delimited(path: Path, text: str, columns: Columns) -> Rows:
    """Parse the `text` of a CSV or TSV file, whatever its separator and wherever its header."""
    lines = text.split("\n")
    start = columns.header_index(_split_header(path, line, columns)[1] for line in lines)
    separator, titles = _split_header(path, lines[start], columns)
    above = [line.split(separator) if _fills_a_row(line, separator, len(titles)) else [] for line in lines[:start]]
    return _rows(path, above + _parse(path, lines, start, separator), start, columns)


def read_workbook(path: Path, columns: Columns) -> dict[str, Rows]:
    """The rows of the one sheet that holds a table, or of several that are each named for a split."""
    from openpyxl import load_workbook

    shown, hidden = {}, []
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles, which are not read
            for sheet in load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs record too small a size
                grid = [[_as_shown(cell) for cell in row] for row in sheet.iter_rows()]
                if all(is_blank(cell) for row in grid for cell in row):
                    continue
                if sheet.sheet_state == "visible":
                    shown[sheet.title] = grid
                else:
                    hidden.append(sheet.title)
    except Exception as error:  # zipfile, the XML parser and openpyxl each have their own types
        raise UserError(f"{path} is not a readable workbook: {first_line(error)}. Save it as CSV UTF-8.") from None
    tables = [name for name, grid in shown.items() if _holds_a_table(grid, columns)]
    if len(tables) > 1 and not all(map(split_named, tables)):
        raise UserError(
            f"{path} has several sheets with a table ({', '.join(tables)}). Put their rows on one sheet, name each "
            "sheet for its split (train, validation or test), or hide those that are not to be read."
        )
    if not tables and shown:  # the likeliest, for the error to show
        tables = [max(shown, key=lambda name: max(len(columns.found_in(row)) for row in shown[name]))]
    if unread := [*hidden, *(name for name in shown if name not in tables)]:
        logger.warning("Sheets of %s that are hidden or lack the columns are not read: %s.", path, ", ".join(unread))
    return {name: _rows(path, shown[name], columns.header_index(shown[name]), columns) for name in tables} or {"": []}


def _holds_a_table(grid: Grid, columns: Columns) -> bool:
    """Whether a sheet has rows under the required titles. Notes may use a title too, or list them in a column."""
    start = columns.header_index(grid)
    found = columns.found_in(grid[start])
    if columns.lacking(found) or len(found) < (1 if columns.required else 2):
        return False
    first = next(index for index, title in enumerate(grid[start]) if columns.found_in([title]))
    column = [row[first] for row in grid if first < len(row) and not is_blank(row[first])]
    lists_titles = len(columns.found_in(column)) >= max(2, len(column) / 4)
    return not lists_titles and not all(is_blank(cell) for row in grid[start + 1 :] for cell in row)


def _as_shown(cell: Any) -> str:
    from visp_trl.data.tables.number_formats import formatted  # it imports openpyxl, which is slow

    if cell.value is None or isinstance(cell.value, str):
        return cell.value or ""
    shown = FormattedValue(formatted(cell.value, cell.number_format))
    shown.value = cell.value
    return shown


def _split_header(path: Path, line: str, columns: Columns) -> tuple[str, list[str]]:
    """The separator that makes the most known titles of the line, and the titles."""
    usual = "," if path.suffix.lower() == ".csv" else "\t"
    readings = [
        (separator, next(csv.reader([line[:MAX_CELL_LENGTH]], delimiter=separator, skipinitialspace=True)))
        for separator in (usual, *(other for other in _SEPARATORS if other != usual and other in line))
    ]
    return max(readings, key=lambda reading: (len(columns.found_in(reading[1])), len(reading[1])))


def _parse(path: Path, lines: list[str], start: int, separator: str) -> Grid:
    body = lines[start:]
    reader = csv.reader((f"{line}\n" for line in body), delimiter=separator, skipinitialspace=True, strict=True)
    grid: Grid = []
    done = 0
    try:
        for row in reader:
            spanned = [line for line in body[done : reader.line_num] if line.strip()]
            done = reader.line_num
            if grid and len(spanned) > 1 and all(_fills_a_row(line, separator, len(grid[0])) for line in spanned):
                raise UserError(
                    f"{path} row {start + len(grid) + 1} can be read two ways: a quote opens a cell that takes in "
                    f"{len(spanned) - 1} more lines, which look like rows. {_HOW_TO_QUOTE} If it is one cell, put it "
                    "on one line, or save the table as .xlsx or JSON Lines."
                )
            grid.append(row)
    except csv.Error as error:
        if separator == "\t" and _is_unquoted(plain := [line.split("\t") for line in body]):
            return plain
        cause = "a quote that does not close at the end of its cell"
        if "field limit" in str(error):
            cause = f"a cell over {MAX_CELL_LENGTH:,} characters, or an unclosed quote"
        raise _malformed(path, f"row {start + len(grid) + 1} has {cause}") from None
    return grid


def _malformed(path: Path, cause: str) -> UserError:
    return UserError(f"{path} is not a well-formed table: {cause}. {_HOW_TO_QUOTE}")


def _is_unquoted(grid: Grid) -> bool:
    """Whether it is TSV as the standard has it, with one whole row a line and no cell in quotes."""
    is_regular = all(len(row) == len(grid[0]) for row in grid if any(map(str.strip, row)))
    return is_regular and not any(re.fullmatch(r'"([^"]|"")*"', cell.strip()) for row in grid for cell in row)


def _fills_a_row(line: str, separator: str, width: int) -> bool:
    """Whether the line has `width` cells. Separators before a space or in 1,000 do not count."""
    pattern = "\t" if separator == "\t" else rf"{re.escape(separator)}(?! |(?<=\d,)\d{{3}}\b)"
    return 1 < width <= len(re.findall(pattern, line)) + 1


def _rows(path: Path, grid: Grid, start: int, columns: Columns) -> Rows:
    header, body = [trimmed(title) for title in grid[start]], grid[start + 1 :]
    if columns.found_in(header) >= columns.required:
        _check_above_header(path, grid[:start], header, columns)
    if path.suffix.lower() == ".xlsx":
        header += [""] * (max(map(len, grid)) - len(header))
    for number, row in enumerate(body, start + 2):
        # Even if the extra cell is empty: a comma in a completion may have pushed an empty last cell there.
        if len(row) > len(header) and not all(map(is_blank, row)):
            raise _malformed(path, f"Expected {len(header)} fields in row {number}, saw {len(row)}")
        row[:] = [SpreadsheetError(cell) if cell in _ERROR_CODES else cell for cell in row[: len(header)]]
        row += [""] * (len(header) - len(row))
    titles = [title or f"column_{index + 1}" for index, title in enumerate(header)]
    if repeated := [title for title in titles if titles.count(title) > 1]:
        raise UserError(f"{path} has two columns named `{repeated[0]}`. Rename one.")
    used = [index for index, title in enumerate(header) if title or any(row[index].strip() for row in body)]
    folded = [fold(title) for title in header]
    return [
        (f"row {number}", {titles[index]: row[index] for index in used})
        for number, row in enumerate(body, start + 2)
        # Files that were joined repeat their header.
        if not all(fold(cell) == title for cell, title in zip(row, folded, strict=True))
    ]


def _check_above_header(path: Path, rows: Grid, header: list[str], columns: Columns) -> None:
    """Refuse rows that a sort has moved above the header. A title there is passed over."""
    for number, row in enumerate(rows, 1):
        filled = [title for title, cell in zip(header, row, strict=False) if not is_blank(cell)]
        if len(filled) > _MAX_TITLE_CELLS and columns.found_in(filled) >= columns.required:
            raise UserError(
                f"{path} row {number} looks like data, but is above the header in row {len(rows) + 1}. "
                "Move the header to the top, or delete the row."
            )
