"""Seeded 8:1:1 splits in which no held-out row has a training row's text or image."""

import logging
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from visp_trl.data.leaks.between_splits import LAXER_SPLIT, image_numbers, linked_rows, separate_training_leaks
from visp_trl.data.leaks.near_duplicates import imageless_question, question
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.text import copy_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits(Mapping[str, list[Row]]):
    """The rows of a data set, by split. `splits[name]` gives the split that a flag names."""

    train: list[Row]
    validation: list[Row]
    test: list[Row]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        """Sort rows by their `split` column, in order. Each gets every column, with None where it had no cell."""
        blank = dict.fromkeys(name for row in rows for name in row)
        return cls(*([blank | row for row in rows if row["split"] == name] for name in SPLITS))

    @property
    def held_out(self) -> list[Row]:
        return [*self.validation, *self.test]

    @property
    def rows(self) -> list[Row]:
        return [*self.train, *self.held_out]

    def __getitem__(self, name: str) -> list[Row]:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return iter(SPLITS)

    def __len__(self) -> int:
        return len(SPLITS)


def by_split(rows: Sequence[Row], seed: int) -> Splits:
    """Split the rows, with no near-duplicate of a held-out row in training."""
    return Splits.of(split_rows(rows, seed))


def split_rows(
    rows: Sequence[Row], seed: int, kind: str = "training rows", *, may_lose_most: bool = False
) -> list[Row]:
    """The rows in their order, each with its `split`. A table's own split loses its leaking rows, called `kind`."""
    if "split" not in rows[0]:
        return with_splits(rows, seed)
    kept, lost = separate_training_leaks(rows, may_lose_most=may_lose_most)
    if lost:
        ids = listed([row["id"] for row in lost], ", ")
        logger.warning("%d %s have a held-out row's text or image, and are left out: %s", len(lost), kind, ids)
    return kept


def with_splits(rows: Sequence[Row], seed: int) -> list[Row]:
    """Draw a split for each row, which it shares with its near-duplicates."""
    numbers = image_numbers(rows)
    shown = [numbers[place] or imageless_question(row) or place for place, row in enumerate(rows)]
    copies = list(zip(map(example_key, rows), shown, strict=True))
    return split_by_groups(rows, linked_rows(rows), seed, copies)


def split_by_groups(
    rows: Sequence[Row], groups: Sequence[Hashable], seed: int, copies: Sequence[Hashable] = ()
) -> list[Row]:
    """Draw a split for each row, which it shares with its group.

    Rows with an equal key in `copies` count once, so a table is split alike before and after `visp prepare`.
    """
    keys = copies or range(len(rows))
    group_of = dict(zip(keys, groups, strict=True))
    split_of = dict(zip(group_of, assign_splits(list(group_of.values()), seed), strict=True))
    return [row | {"split": split_of[key]} for row, key in zip(rows, keys, strict=True)]


def example_key(row: Row) -> Hashable:
    """Equal for copies of an example on one image. Another target, question or label makes another example."""
    return (copy_key(text), question(row)) if isinstance(text := row.get("text"), str) and text else row["id"]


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


def why_empty(rows: Sequence[Row], split: str) -> str:
    """Why these rows, as they were read, leave a split empty, and what to do about it."""
    if "split" in rows[0]:
        if any(row["split"] == split for row in rows):
            return f"Each of its {split} rows has the text or the image of a held-out row. {LAXER_SPLIT}"
        return f"The table's own split puts no row in {split}. Mark some, or remove the split to get 8:1:1."
    groups = len(set(linked_rows(rows)))
    if groups == len(rows):
        return f"It has only {len(rows)} rows, and three splits need at least 3. Add rows."
    return (
        f"Rows with equal texts or near-identical images share a split, and its {len(rows)} rows form only "
        f"{groups} such group(s), too few or too large to hold out a tenth. Add rows that differ. {LAXER_SPLIT}"
    )
