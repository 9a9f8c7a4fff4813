"""Keep near-duplicates out of different splits of one table, and count those that are."""

import logging
from collections.abc import Hashable, Sequence

from visp_trl.data.leaks.image_copies import image_groups
from visp_trl.data.leaks.near_duplicates import (
    BY_NOTHING,
    BY_TEXT,
    LINKED_BY,
    ExampleHashes,
    completion_key,
    completions_of,
    has_own_image,
    linked_groups,
)
from visp_trl.data.listing import listed
from visp_trl.data.rows import Row
from visp_trl.errors import UserError

logger = logging.getLogger(__name__)

LAXER_SPLIT = "If one picture serves many posts, `visp prepare --no_image_grouping` links posts by text alone."


def linked_rows(rows: Sequence[Row]) -> list[int]:
    """A number for each row, shared by those that must share a split."""
    texts = [
        completion_key(completions[0], row) if (completions := completions_of(row)) else place
        for place, row in enumerate(rows)
    ]
    return linked_groups(texts) if rows[0].get(LINKED_BY) == BY_TEXT else linked_groups(texts, own_image_groups(rows))


def own_image_groups(rows: Sequence[Row]) -> list[Hashable]:
    """A value for each row, shared by those with near-identical images of their own."""
    groups = iter(image_groups([row["image"] for row in rows if has_own_image(row)]))
    return [next(groups) if has_own_image(row) else f"none {index}" for index, row in enumerate(rows)]


def training_leaks(rows: Sequence[Row]) -> list[bool]:
    """Whether each row is a training row with the text or the image of a held-out one."""
    linked_by = rows[0].get(LINKED_BY)
    held_out = ExampleHashes.of(row for row in rows if row["split"] != "train" and linked_by != BY_NOTHING)
    found = held_out.match(rows, by_text_alone=linked_by == BY_TEXT)
    return [is_found and row["split"] == "train" for row, is_found in zip(rows, found, strict=True)]


def without_training_leaks(rows: Sequence[Row], kind: str, *, may_lose_most: bool) -> list[Row]:
    """Drop the `training_leaks` of a table that has its own split, with a warning that calls them `kind`."""
    leaks = training_leaks(rows)
    if not may_lose_most:
        refuse_losing_most(rows, leaks)
    if ids := [row["id"] for row, is_leak in zip(rows, leaks, strict=True) if is_leak]:
        logger.warning(
            "%d %s have a held-out post's text or picture, and are left out: %s", len(ids), kind, listed(ids, ", ")
        )
    return [row for row, is_leak in zip(rows, leaks, strict=True) if not is_leak]


def refuse_losing_most(rows: Sequence[Row], leaks: Sequence[bool]) -> None:
    """Refuse a table in which most training rows leak, since a model would learn from an odd remnant."""
    lost = [row for row, is_leak in zip(rows, leaks, strict=True) if is_leak]
    training = sum(row["split"] == "train" for row in rows)
    if 2 * len(lost) <= training:
        return
    by_text = sum(ExampleHashes.of(row for row in rows if row["split"] != "train").match(lost, by_text_alone=True))
    if 2 * by_text > len(lost):
        cause = f"{by_text} have a held-out post's text. If equal texts are no copies in this table, add a column "
        cause += f"`{LINKED_BY}` that says `{BY_NOTHING}`, which turns the checks off."
    else:
        cause = f"{len(lost) - by_text} have a held-out post's picture or id. {LAXER_SPLIT}"
    raise UserError(
        f"{len(lost)} of the {training} training posts, such as {lost[0]['id']}, would be left out as copies of "
        f"held-out ones: {cause} Otherwise correct the split, or remove it to get one with no leak."
    )


def overlap(rows: Sequence[Row], groups: Sequence[int]) -> dict[str, dict[str, int]]:
    """For each held-out split, how many of its rows have a training row's text, or its `image_groups` number."""
    keyed = [
        (row["split"], next((completion_key(text, row) for text in completions_of(row)), ""), group)
        for row, group in zip(rows, groups, strict=True)
    ]
    texts = {text for split, text, _ in keyed if split == "train" and text}
    seen = {group for split, _, group in keyed if split == "train"}
    return {
        name: {
            "posts": sum(split == name for split, _, _ in keyed),
            "text_in_train": sum(split == name and text in texts for split, text, _ in keyed),
            "image_in_train": sum(split == name and group in seen for split, _, group in keyed),
        }
        for name in ("validation", "test")
    }
