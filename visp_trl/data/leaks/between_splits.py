"""Keep near-duplicates out of different splits of one table, and count those that are."""

from collections.abc import Callable, Hashable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.leaks.image_copies import image_groups
from visp_trl.data.leaks.near_duplicates import ExampleHashes, completion_key, imageless_question, linked_groups
from visp_trl.data.rows import BY_NOTHING, BY_QUESTION, BY_TEXT, LINKED_BY, Row, completions_of, own_images
from visp_trl.errors import UserError

ImageGrouping = Callable[[Sequence[str]], list[int]]

LAXER_SPLIT = "If one image serves many rows, `visp prepare --no_image_grouping` links rows by text alone."


def linked_rows(rows: Sequence[Row]) -> list[int]:
    """A number for each row, shared by those that must share a split."""
    texts = [_first_completion_key(row) if completions_of(row) else place for place, row in enumerate(rows)]
    questions = [imageless_question(row) or place for place, row in enumerate(rows)]
    return linked_groups(texts, questions, *([] if rows[0].get(LINKED_BY) == BY_TEXT else [own_image_groups(rows)]))


def image_numbers(rows: Sequence[Row], group: ImageGrouping = image_groups) -> list[tuple[int, ...]]:
    """For each row, the number that `group` gives each of its own images."""
    numbers = iter(group([path for row in rows for path in own_images(row)]))
    return [tuple(next(numbers) for _ in own_images(row)) for row in rows]


def own_image_groups(rows: Sequence[Row], group: ImageGrouping = image_groups) -> list[Hashable]:
    """A value for each row, shared by those that are joined, directly or not, by an image of their own."""
    numbers = image_numbers(rows, group)
    joined = DisjointSet(number for of_row in numbers for number in of_row)
    for of_row in numbers:
        for number in of_row[1:]:
            joined.merge(of_row[0], number)
    return [joined[of_row[0]] if of_row else f"none {index}" for index, of_row in enumerate(numbers)]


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
        cause = f"{by_text} have a held-out row's text. If equal texts are no copies in this table, add a column "
        cause += f"`{LINKED_BY}` that says `{BY_QUESTION}`, which compares answers only where the question and the "
        cause += f"image are the same, or `{BY_NOTHING}`, which turns the checks off."
    else:
        cause = f"{len(lost) - by_text} have a held-out row's image or id. {LAXER_SPLIT}"
    return UserError(
        f"{len(lost)} of the {training} training rows, such as {lost[0]['id']}, would be left out as copies of "
        f"held-out ones: {cause} Otherwise correct the split, or remove it to get one with no leak."
    )


def overlap(rows: Sequence[Row], numbers: Sequence[tuple[int, ...]]) -> dict[str, dict[str, int]]:
    """For each held-out split, how many of its rows have a training row's text, or one of its `image_numbers`."""
    texts = [{_first_completion_key(row), imageless_question(row)} - {None} for row in rows]
    keyed = list(zip((row["split"] for row in rows), texts, numbers, strict=True))
    seen_texts = {key for split, keys, _ in keyed if split == "train" for key in keys}
    seen_images = {number for split, _, images in keyed if split == "train" for number in images}
    return {
        name: {
            "posts": sum(split == name for split, _, _ in keyed),
            "text_in_train": sum(split == name and not seen_texts.isdisjoint(keys) for split, keys, _ in keyed),
            "image_in_train": sum(split == name and not seen_images.isdisjoint(images) for split, _, images in keyed),
        }
        for name in ("validation", "test")
    }


def _first_completion_key(row: Row) -> str | None:
    return next((completion_key(text, row) for text in completions_of(row)), None)
