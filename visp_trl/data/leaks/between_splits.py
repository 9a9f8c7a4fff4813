"""Keep near-duplicates out of different splits of one table, and count those that are."""

from collections.abc import Callable, Hashable, Sequence

from visp_trl.data.leaks.image_copies import image_groups
from visp_trl.data.leaks.near_duplicates import ExampleHashes, completion_key, linked_groups
from visp_trl.data.rows import BY_NOTHING, BY_TEXT, LINKED_BY, Row, completions_of, has_own_image
from visp_trl.errors import UserError

LAXER_SPLIT = "If one picture serves many posts, `visp prepare --no_image_grouping` links posts by text alone."


def linked_rows(rows: Sequence[Row]) -> list[int]:
    """A number for each row, shared by those that must share a split."""
    texts = [_first_completion_key(row) if completions_of(row) else place for place, row in enumerate(rows)]
    return linked_groups(texts) if rows[0].get(LINKED_BY) == BY_TEXT else linked_groups(texts, own_image_groups(rows))


def own_image_groups(rows: Sequence[Row], group: Callable[[Sequence[str]], list[int]] = image_groups) -> list[Hashable]:
    """A value for each row, shared by those whose own images `group` gives one number."""
    groups = iter(group([row["image"] for row in rows if has_own_image(row)]))
    return [next(groups) if has_own_image(row) else f"none {index}" for index, row in enumerate(rows)]


def separate_training_leaks(rows: Sequence[Row], *, may_lose_most: bool = False) -> tuple[list[Row], list[Row]]:
    """Take out of a table with its own split the training rows that have the text or the image of a held-out row.

    Args:
        rows: Each has its `split`.
        may_lose_most: Whether to accept that most training rows leak, and a model would learn from an odd remnant.

    Returns:
        The rows that stay, and those that leak.
    """
    linked_by = rows[0].get(LINKED_BY)
    held_out = ExampleHashes.of(row for row in rows if row["split"] != "train" and linked_by != BY_NOTHING)
    found = held_out.match(rows, by_text_alone=linked_by == BY_TEXT)
    leaks = [is_found and row["split"] == "train" for row, is_found in zip(rows, found, strict=True)]
    lost = [row for row, is_leak in zip(rows, leaks, strict=True) if is_leak]
    training = sum(row["split"] == "train" for row in rows)
    if 2 * len(lost) > training and not may_lose_most:
        raise _most_leak(lost, training, held_out)
    return [row for row, is_leak in zip(rows, leaks, strict=True) if not is_leak], lost


def _most_leak(lost: Sequence[Row], training: int, held_out: ExampleHashes) -> UserError:
    by_text = sum(held_out.match(lost, by_text_alone=True))
    if 2 * by_text > len(lost):
        cause = f"{by_text} have a held-out post's text. If equal texts are no copies in this table, add a column "
        cause += f"`{LINKED_BY}` that says `{BY_NOTHING}`, which turns the checks off."
    else:
        cause = f"{len(lost) - by_text} have a held-out post's picture or id. {LAXER_SPLIT}"
    return UserError(
        f"{len(lost)} of the {training} training posts, such as {lost[0]['id']}, would be left out as copies of "
        f"held-out ones: {cause} Otherwise correct the split, or remove it to get one with no leak."
    )


def overlap(rows: Sequence[Row], groups: Sequence[int]) -> dict[str, dict[str, int]]:
    """For each held-out split, how many of its rows have a training row's text, or its `image_groups` number."""
    keyed = [(row["split"], _first_completion_key(row), group) for row, group in zip(rows, groups, strict=True)]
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


def _first_completion_key(row: Row) -> str | None:
    return next((completion_key(text, row) for text in completions_of(row)), None)
