"""The rows on which a run of 0.2.0 trained, so that it resumes exactly and is scored on the split that it had."""

import random
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.examples import columns_to_fill, read_records
from visp_trl.data.leaks.answers import without_giveaways
from visp_trl.data.leaks.image_copies import near_hashes, perceptual_hashes
from visp_trl.data.leaks.near_duplicates import (
    BY_NOTHING,
    BY_TEXT,
    LINKED_BY,
    completions_of,
    has_own_image,
    linked_groups,
    network_ids,
)
from visp_trl.data.rows import Row, clean_rows
from visp_trl.data.splits import assign_splits
from visp_trl.data.tables.user_split import without_inferred_splits
from visp_trl.data.text import copy_key, letters_key, text_key
from visp_trl.migrations.cells import as_released
from visp_trl.migrations.rows_0_1 import released_datasets
from visp_trl.sarcasm.dip import data
from visp_trl.sarcasm.extra_text import as_posts, subjects
from visp_trl.sarcasm.spelling import natural_spelling


def read_posts(
    source: str | Path, fields: Collection[str], optional_target: bool, columns: Mapping[str, str], skip_bad_rows: bool
) -> list[Row]:
    with without_inferred_splits():
        records = as_released(read_records(source, ("image",), fields, columns))
    filled = [*columns_to_fill(source, records, fields, optional_target), *(set(fields) - {"target"})]
    return clean_rows(records, filled, skip_bad_rows=skip_bad_rows)


def split_posts(rows: Sequence[Row], seed: int) -> Any:
    return released_datasets(without_giveaways(split_rows(rows, seed)))


def split_rows(rows: Sequence[Row], seed: int) -> list[Row]:
    """Any equal letters, however few, and any near hashes linked two posts."""
    linked_by = rows[0].get(LINKED_BY)
    if "split" in rows[0]:
        held_out = [row for row in rows if row["split"] != "train" and linked_by != BY_NOTHING]
        is_held_out = matcher(held_out, by_text_alone=linked_by == BY_TEXT)
        return [row for row in rows if row["split"] != "train" or not is_held_out(row)]
    found = iter(image_groups([row["image"] for row in rows if has_own_image(row)]))
    pictures = [next(found) if has_own_image(row) else f"none {place}" for place, row in enumerate(rows)]
    texts = [letters_key(said[0]) if (said := completions_of(row)) else place for place, row in enumerate(rows)]
    keys = list(zip(map(_example_key, rows), pictures, strict=True))
    groups = dict(zip(keys, linked_groups(texts, *([] if linked_by == BY_TEXT else [pictures])), strict=True))
    splits = dict(zip(groups, assign_splits(list(groups.values()), seed), strict=True))
    return [row | {"split": splits[key]} for row, key in zip(rows, keys, strict=True)]


def image_groups(paths: Sequence[str]) -> list[int]:
    hashes = perceptual_hashes(paths)
    linked, distinct = DisjointSet(hashes), np.array(list(set(hashes)), dtype=np.uint64)
    for value in distinct.tolist():
        for other in near_hashes(value, distinct):
            linked.merge(value, other)
    return [linked[value] for value in hashes]


def matcher(posts: Iterable[Row], by_text_alone: bool = False) -> Callable[[Row], bool]:
    """Whether a row has the letters, the picture's hash or the id of one of `posts`."""
    rows = list(posts)
    texts = {letters_key(text) for row in rows for text in completions_of(row)}
    rows = [] if by_text_alone else rows
    hashes = np.array(perceptual_hashes([row["image"] for row in rows if has_own_image(row)]), dtype=np.uint64)
    ids = {name for row in rows for name in network_ids(row)}
    return lambda row: bool(
        texts.intersection(map(letters_key, completions_of(row)))
        or (has_own_image(row) and near_hashes(perceptual_hashes([row["image"]])[0], hashes))
        or ids & network_ids(row)
    )


def detector_data(
    source: str | Path,
    images: str | None,
    posts: Sequence[Row],
    *,
    seed: int,
    borrow: bool,
    skip_bad_rows: bool,
    is_tuned: bool,
) -> Any:
    """`posts` are the generator's held-out ones."""
    with without_inferred_splits():
        records = as_released(data.read_labelled(source, images))
    missing = data.without_image(records) if borrow else []
    pool = data.usable_images(data.lending_folder(missing, images)) if missing else []
    for record in missing:
        record.cells.update(image=None, borrowed=True)
    rows = split_rows(data.labelled_rows(records, skip_bad_rows), seed)
    held_out = [row["image"] for row in (*posts, *rows) if row["split"] != "train" and has_own_image(row)]
    hashes, choice = np.array(perceptual_hashes(held_out), dtype=np.uint64), random.Random(seed).choice
    pool = [path for path, value in zip(pool, perceptual_hashes(pool), strict=True) if not near_hashes(value, hashes)]
    rows = [row | {"image": row["image"] or choice(pool)} for row in rows]
    is_out = {
        "train": matcher(posts),
        "validation": matcher(row for row in posts if is_tuned and row["split"] == "test"),
    }
    return released_datasets([row for row in rows if row["split"] == "test" or not is_out[row["split"]](row)])


def extra_posts(source: str, posts: Mapping[str, Sequence[Row]], seed: int) -> list[Row]:
    is_known = matcher(post for split in posts.values() for post in split)
    with without_inferred_splits():
        texts = data.sarcastic_training(data.labelled_rows(as_released(data.read_texts(source))))
    new = [row for row in texts if not (is_known(row) or is_known(row | {"text": natural_spelling(row["text"])}))]
    return as_posts(new, posts["train"], seed, subjects)


def _example_key(row: Row) -> Hashable:
    def letters_and_emoji(text: str) -> str:
        return letters_key(text) + copy_key(text).removeprefix(text_key(text))

    if not row.get("text"):
        return row["id"]
    return letters_and_emoji(row["text"]), letters_and_emoji(str(row.get("target") or row.get("label")))
