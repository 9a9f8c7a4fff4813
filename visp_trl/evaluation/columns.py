"""Read a column that some rows may lack, such as the target or the reference completion."""

from collections.abc import Sequence

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import as_text


def column(rows: Sequence[Row], name: str) -> list[str]:
    """The text of each row's cell, or "" where it has none."""
    return [as_text(row.get(name)) for row in rows]


def having(rows: Sequence[Row], name: str) -> np.ndarray:
    """A mask of the rows whose cell is not empty."""
    return np.array([bool(cell) for cell in column(rows, name)], bool)
