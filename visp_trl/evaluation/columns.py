"""A post's target and its reference comment, either of which a task may lack."""

from collections.abc import Sequence

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import as_text


def column(rows: Sequence[Row], name: str) -> list[str]:
    """Empty for a post that has none."""
    return [as_text(row.get(name)) for row in rows]


def having(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([bool(cell) for cell in column(rows, name)], bool)
