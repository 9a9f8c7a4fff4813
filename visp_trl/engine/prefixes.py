"""Find the starts that a batch's rows have in common, and lay the distinct tokens end to end."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Branch:
    """A row's real tokens: the first `borrowed` are an earlier row's, and the others are computed for this one."""

    row: int
    start: int
    length: int
    borrowed: int

    @property
    def computed(self) -> int:
        return self.length - self.borrowed

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.length)


@dataclass(frozen=True)
class Packing:
    """How a (rows, columns) batch maps to one packed row of tokens."""

    branches: list[Branch]
    """In the order in which their tokens are packed."""
    sources: NDArray[np.int64]
    """(packed tokens,): where each comes from in the flattened batch. Those after the branches' are padding."""
    places: NDArray[np.int64]
    """(rows, columns): which packed token stands for each of the batch's."""

    @property
    def real_tokens(self) -> int:
        return sum(branch.computed for branch in self.branches)


def pack(kinds: NDArray[np.int64], is_real: NDArray[np.bool_], is_two_way: NDArray[np.bool_]) -> Packing | None:
    """Pack a batch so that no common start is there twice.

    Args:
        kinds: (rows, columns, n) numbers that are equal for equal tokens at equal positions.
        is_real: (rows, columns), false at padding.
        is_two_way: (rows, columns), true in runs of tokens that see each other. A run is shared whole or not at all.

    Returns:
        None if a row is empty, or has padding between its tokens.
    """
    rows, width = is_real.shape
    starts, lengths = is_real.argmax(1).tolist(), is_real.sum(1).tolist()
    spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    if not all(lengths) or not all(is_real[row, spans[row]].all() for row in range(rows)):
        return None

    # In sorted order, no earlier row has more in common with a row than the one just before it.
    order = sorted(range(rows), key=lambda row: kinds[row, spans[row]].tobytes())
    branches: list[Branch] = []
    places, sources = np.zeros((rows, width), dtype=np.int64), list[int]()
    for before, row in zip([None, *order], order, strict=False):
        span, borrowed = spans[row], 0
        if before is not None:
            borrowed = _common_start(kinds[row, span], kinds[before, spans[before]])
            runs = is_two_way[row, span], is_two_way[before, spans[before]]
            while borrowed and any(run[borrowed - 1 : borrowed + 1].sum() == 2 for run in runs):
                borrowed -= 1
            places[row, span][:borrowed] = places[before, spans[before]][:borrowed]
        branches.append(Branch(row, span.start, lengths[row], borrowed))
        places[row, span][borrowed:] = len(sources) + np.arange(lengths[row] - borrowed)
        places[row, span.stop :] = places[row, span.stop - 1]
        sources += range(row * width + span.start + borrowed, row * width + span.stop)

    # A loss may score a row's first token from the padding before it, so that padding is computed too.
    padding: dict[bytes, int] = {}
    for row in (row for row in range(rows) if starts[row]):
        kind = kinds[row, starts[row] - 1].tobytes()
        if kind not in padding:
            padding[kind] = len(sources)
            sources.append(row * width + starts[row] - 1)
        places[row, : starts[row]] = padding[kind]
    return Packing(branches, np.array(sources, dtype=np.int64), places)


def _common_start(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differs = (first[:length] != second[:length]).any(1)
    return int(differs.argmax()) if differs.any() else length
