"""Count the rows that each step of a preparation keeps, and describe what is left."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean

import pandas as pd

from visp_trl.data.rows import Row
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.text import spaced_words

PLACE = "_place"
"""The working column that identifies a row by where it was read, such as a file and a line."""
WITH_TARGET, SHORT_ENOUGH, DIP_KEPT = "with a target", "of at most 40 words", "kept by the DIP filter"
APART = "apart from held-out posts"

_PAPER_FUNNEL = {
    "more_plus": {WITH_TARGET: 3510, SHORT_ENOUGH: 3512, DIP_KEPT: 2279},
    "msti": {WITH_TARGET: 3419, SHORT_ENOUGH: 3385, DIP_KEPT: 2678},
}
_PAPER_TABLE_1 = {
    "train": (3976, 16.39, 9927, 2.72, 3608),
    "validation": (497, 16.25, 2575, 2.69, 778),
    "test": (497, 17.38, 2570, 2.65, 747),
}


class Funnel:
    """How many rows each step kept, and which rows it dropped.

    Args:
        public: The rows are from the paper's public sources, so count each source, and show the paper's counts too.
    """

    def __init__(self, public: bool) -> None:
        self.public = public
        self.steps: dict[str, dict[str, int]] = {}
        self.dropped: list[dict[str, str]] = []
        self._places: dict[str, str] = {}

    def record(self, step: str, rows: Iterable[Row]) -> None:
        """Note the rows that are left after `step`. Those of the step before that are gone count as dropped."""
        kept = list(rows)
        places = {row[PLACE]: str(row.get("image")) for row in kept}
        gone = [(place, image) for place, image in self._places.items() if place not in places]
        self.dropped += [{"row": place, "image": image, "not": step} for place, image in gone]
        self._places = places
        sources = Counter(row["source"] for row in kept) if self.public else Counter()
        self.steps[step] = {name: sources[name] for name in _PAPER_FUNNEL if self.public} | {"total": len(kept)}

    def table(self) -> str:
        """The counts as a table to print."""
        frame = pd.DataFrame.from_dict(self.steps, orient="index")
        if self.public:
            frame = frame.reindex([*frame.index, *([] if DIP_KEPT in self.steps else [DIP_KEPT])]).astype("Int64")
            for name, counts in _PAPER_FUNNEL.items():
                frame[f"paper {name}"] = pd.Series(counts, dtype="Int64")
        return frame.astype(object).fillna("-").to_string()


def statistics(rows: Sequence[Row]) -> dict[str, dict[str, float]]:
    """Each split's size, mean lengths and vocabulary, as in the paper's Table 1. Spaces separate words."""
    table: dict[str, dict[str, float]] = {}
    for split in SPLITS:
        in_split = [row for row in rows if row["split"] == split]
        table[split] = {"posts": len(in_split)}
        for column in ("text", "target"):
            cells = [spaced_words(row[column].lower()) for row in in_split if row.get(column)]
            table[split][f"{column}_mean_words"] = round(fmean(map(len, cells)), 2) if cells else 0
            table[split][f"{column}_vocabulary"] = len({word for cell in cells for word in cell})
    return table


def statistics_table(by_split: dict[str, dict[str, float]], public: bool) -> str:
    """The `statistics` as a table to print, with the paper's below them for its `public` sources."""
    paper = {f"paper {split}": dict(zip(by_split[split], row, strict=True)) for split, row in _PAPER_TABLE_1.items()}
    return pd.DataFrame.from_dict(by_split | (paper if public else {}), orient="index").to_string()
