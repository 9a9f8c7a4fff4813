"""Read numbers as people write them, without guessing whether 1,200 is above or below 950."""

import math
import unicodedata
from collections.abc import Iterable

import regex

from visp_trl.data.tables.cells import FormattedValue, trimmed
from visp_trl.errors import UserError

_SPELLINGS = str.maketrans({"\u2212": "-", "\u2019": "'", "\u066b": ".", "\u066c": " "})
_SWITCHES = {"true": "1", "false": "0"}
_CURRENCY = regex.compile(r" ?\p{Sc} ?")
_WITH_DECIMAL_MARK = {
    mark: regex.compile(
        # India groups by twos above the first thousand.
        rf"[+-]?(?=[{mark}]?\d)(\d*|(?!0)\d{{1,3}}([ '{other}])(\d{{2,3}}\2)*\d{{3}})([{mark}]\d*)?(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


class NumberColumn:
    """Reads the numbers of one column. Where a cell can be read two ways, the column's other cells decide."""

    def __init__(self, name: str, cells: Iterable[object] = ()) -> None:
        typed = [_readings(cell) for cell in cells if isinstance(cell, str) and not isinstance(cell, FormattedValue)]
        self.name = name
        self.decimal_marks = {mark for readings in typed if len(readings) == 1 for mark in readings}
        self.has_hundreds = any(100 <= abs(max(readings.values(), default=0)) < 1000 for readings in typed)

    def read(self, cell: object) -> float:
        """The number in a cell. That of a workbook is read whole, however few digits its format shows."""
        cell = cell.value if isinstance(cell, FormattedValue) else cell
        readings = _readings(str(cell))
        if not readings:
            raise UserError(f"`{self.name}` is {cell!r}, not a number")
        if len(set(readings.values())) == 1:
            return next(iter(readings.values()))
        if not isinstance(cell, str):
            return readings["."]
        if len(self.decimal_marks) == 1:
            return readings[min(self.decimal_marks)]
        if "." in cell and not self.has_hundreds:  # 4.333 beside 5 is a mean, but 1.200 beside 950 may be a count
            return readings["."]
        small, large = sorted(readings.values(), key=abs)
        raise UserError(
            f"`{self.name}` is {cell!r}, which may be {large:g} or {small:g}. Write the column without thousands "
            "separators and with a decimal point, as in 1200 and 1.2000, or save the table as .xlsx"
        )


def _readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark with which it is a number."""
    text = _CURRENCY.sub("", unicodedata.normalize("NFKC", trimmed(cell)).lower().translate(_SPELLINGS))
    text = regex.sub(r"^\((.*)\)$", r"-\1", text)  # as accounts write a negative number
    digits, scale = (text[:-1].strip(), 100) if text.endswith("%") else (_SWITCHES.get(text, text), 1)
    readings = {
        mark: float(regex.sub(rf"[[ '.,]--[{mark}]]", "", digits, flags=regex.V1).replace(",", ".")) / scale
        for mark, pattern in _WITH_DECIMAL_MARK.items()
        if pattern.fullmatch(digits)
    }
    return {mark: number for mark, number in readings.items() if math.isfinite(number)}
