"""Seeded 8:1:1 splits that keep related posts together."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from visp_trl.data.rows import Row, to_dataset
from visp_trl.data.tables import SPLITS
from visp_trl.data.text import text_key


def assign_splits(groups: Sequence[Hashable], seed: int) -> list[str]:
    """A split for each row; rows with the same group share one."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    shuffled = list(members.values())
    random.Random(seed).shuffle(shuffled)
    tenth = max(round(len(groups) / 10), 1 if len(shuffled) >= len(SPLITS) else 0)
    room = {"test": tenth, "validation": tenth}
    splits = ["train"] * len(groups)
    for indices in shuffled:
        if split := next((name for name in room if room[name] >= len(indices)), None):
            room[split] -= len(indices)
            for index in indices:
                splits[index] = split
    return splits


def by_split(rows: Sequence[Row], seed: int) -> Any:
    """A `DatasetDict` with all three splits. Rows without a `split` get one, with equal texts kept together."""
    from datasets import DatasetDict

    if "split" not in rows[0]:
        splits = assign_splits([text_key(row["text"]) for row in rows], seed)
        rows = [row | {"split": split} for row, split in zip(rows, splits, strict=True)]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return DatasetDict({name: to_dataset([row for row in rows if row["split"] == name], columns) for name in SPLITS})
