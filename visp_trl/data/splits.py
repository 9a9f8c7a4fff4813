"""Seeded 8:1:1 splits in which no held-out post has a training post's text or picture."""

import logging
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from visp_trl.data.leaks.answers import without_giveaways
from visp_trl.data.leaks.image_copies import image_groups
from visp_trl.data.leaks.near_duplicates import (
    LINKED_BY,
    ExampleHashes,
    completion_key,
    completions_of,
    has_own_image,
    linked_groups,
    question,
)
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.data.tables.reading import SPLITS
from visp_trl.data.text import copy_key
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)

BY_TEXT, BY_NOTHING = "text", "nothing"
_LAXER = "If one picture serves many posts, `visp prepare --no_image_grouping` links posts by text alone."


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


def by_split(rows: Sequence[Row], seed: int, prompt_template: str | None = None) -> Splits:
    """All three splits, with no leak between them or from a prompt."""
    return Splits.of(without_giveaways(split_rows(rows, seed), prompt_template))


def split_rows(
    rows: Sequence[Row], seed: int, kind: str = "training posts", *, may_lose_most: bool = False
) -> list[Row]:
    """The rows in their order, each with its `split`. A table's own split loses its leaking training rows."""
    if "split" not in rows[0]:
        return with_splits(rows, seed)
    leaks = training_leaks(rows)
    if not may_lose_most:
        refuse_losing_most(rows, leaks)
    if ids := [row["id"] for row, is_leak in zip(rows, leaks, strict=True) if is_leak]:
        logger.warning(
            "%d %s have a held-out post's text or picture, and are left out: %s", len(ids), kind, listed(ids, ", ")
        )
    return [row for row, is_leak in zip(rows, leaks, strict=True) if not is_leak]


def refuse_losing_most(rows: Sequence[Row], leaks: Sequence[bool]) -> None:
    """Then the table is not what the check takes it for, and a model would learn from an odd remnant."""
    lost = [row for row, is_leak in zip(rows, leaks, strict=True) if is_leak]
    training = sum(row["split"] == "train" for row in rows)
    if 2 * len(lost) <= training:
        return
    by_text = sum(ExampleHashes.of(row for row in rows if row["split"] != "train").match(lost, by_text_alone=True))
    if 2 * by_text > len(lost):
        cause = f"{by_text} have a held-out post's text. If equal texts are no copies in this table, add a column "
        cause += f"`{LINKED_BY}` that says `{BY_NOTHING}`, which turns the checks off."
    else:
        cause = f"{len(lost) - by_text} have a held-out post's picture or id. {_LAXER}"
    raise UserError(
        f"{len(lost)} of the {training} training posts, such as {lost[0]['id']}, would be left out as copies of "
        f"held-out ones: {cause} Otherwise correct the split, or remove it to get one with no leak."
    )


def with_splits(rows: Sequence[Row], seed: int) -> list[Row]:
    """Copies of a post count once, so a table is split alike before and after `visp prepare` merges them."""
    keys = [(example_key(row), picture) for row, picture in zip(rows, own_image_groups(rows), strict=True)]
    groups = dict(zip(keys, linked_rows(rows), strict=True))
    splits = dict(zip(groups, assign_splits(list(groups.values()), seed), strict=True))
    return [row | {"split": splits[key]} for row, key in zip(rows, keys, strict=True)]


def training_leaks(rows: Sequence[Row]) -> list[bool]:
    """Whether each row is a training post with the text or the picture of a held-out one."""
    linked_by = rows[0].get(LINKED_BY)
    held_out = ExampleHashes.of(row for row in rows if row["split"] != "train" and linked_by != BY_NOTHING)
    found = held_out.match(rows, by_text_alone=linked_by == BY_TEXT)
    return [is_found and row["split"] == "train" for row, is_found in zip(rows, found, strict=True)]


def example_key(row: Row) -> Hashable:
    """Equal for copies of a post on one picture. Another target, question or label makes another example."""
    return (copy_key(text), question(row)) if isinstance(text := row.get("text"), str) and text else row["id"]


def linked_rows(rows: Sequence[Row]) -> list[int]:
    """A number for each row, shared by those that must share a split."""
    texts = [completion_key(said[0], row) if (said := completions_of(row)) else place for place, row in enumerate(rows)]
    return linked_groups(texts) if rows[0].get(LINKED_BY) == BY_TEXT else linked_groups(texts, own_image_groups(rows))


def own_image_groups(rows: Sequence[Row]) -> list[Hashable]:
    """A value for each row, shared by those with near-identical pictures of their own."""
    groups = iter(image_groups([row["image"] for row in rows if has_own_image(row)]))
    return [next(groups) if has_own_image(row) else f"none {index}" for index, row in enumerate(rows)]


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
    """Why these rows, as they were read, leave a split with no post, and what to do about it."""
    if "split" in rows[0]:
        if any(row["split"] == split for row in rows):
            return f"Each of its {split} rows has the text or the picture of a held-out row. {_LAXER}"
        return f"The table's own split puts no row in {split}. Mark some, or remove the split to get 8:1:1."
    groups = len(set(linked_rows(rows)))
    if groups == len(rows):
        return f"It has only {len(rows)} posts, and three splits need at least 3. Add posts."
    return (
        f"Posts with equal texts or near-identical pictures share a split, and its {len(rows)} posts form only "
        f"{groups} such group(s), too few or too large to hold out a tenth. Add posts that differ. {_LAXER}"
    )
