"""Split rows as 0.1.0 and 0.2.0 did, leaks and all, to resume their runs and to score their models."""

import json
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.leaks.between_splits import own_image_groups
from visp_trl.data.leaks.image_copies import near_hashes, perceptual_hashes
from visp_trl.data.leaks.left_out import known
from visp_trl.data.leaks.near_duplicates import ExampleHashes, linked_groups, network_ids
from visp_trl.data.rows import BY_NOTHING, BY_TEXT, LINKED_BY, Row, completions_of, has_own_image
from visp_trl.data.splits import Splits, split_by_groups, with_splits
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.text import compared_part, copy_key, letters_key, text_key


def split_as_trained(rows: Sequence[Row], seed: int, trained: ExampleHashes) -> list[Row]:
    """Split the rows as the release that trained a model did: the one whose training rows the model has learnt."""
    candidates = [with_splits(rows, seed), split_rows_0_2(rows, seed)]
    if all(isinstance(row.get("text"), str) for row in rows):
        candidates.append(_split_rows_0_1(rows, seed))
        if trained == ExampleHashes():  # only 0.1.0 kept no record
            return candidates[-1]
    learnt = known(rows, trained)

    def agreement(candidate: Sequence[Row]) -> int:
        return sum((row["split"] == "train") == is_learnt for row, is_learnt in zip(candidate, learnt, strict=True))

    return max(candidates, key=agreement) if any(learnt) else candidates[0]


def released_splits(rows: Sequence[Row]) -> Splits:
    """The splits as both releases held them: Arrow padded objects and retyped numbers, or made text of them."""
    import pyarrow
    from datasets import Dataset

    def column(name: str, split: str) -> list[Any]:
        cells = [row.get(name) for row in rows if row["split"] == split]
        try:
            pyarrow.array(cells)
        except (pyarrow.ArrowException, OverflowError):
            return [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells]
        return cells

    names = list(dict.fromkeys(name for row in rows for name in row))
    return Splits(*(list(Dataset.from_dict({name: column(name, split) for name in names})) for split in SPLITS))


def splits_0_1(rows: Sequence[Row], seed: int) -> Splits:
    """The splits of 0.1.0: the table's own as they are, or else drawn by text alone."""
    return released_splits(rows if "split" in rows[0] else _split_rows_0_1(rows, seed))


def matcher_0_1(examples: Iterable[Row]) -> Callable[[Row], bool]:
    """0.1.0's test of whether a row is one of the `examples`: by any id, by image file or by text."""
    ids, files, texts = set(), set(), set()
    for example in examples:
        ids |= {example["id"], Path(example["image"]).stem, *(example.get("source_ids") or ())}
        files.add(example["image"])
        texts.add(_text_key_0_1(example["text"]))
    ids = {name for name in ids if not name.startswith("row-")}
    return lambda row: (
        row["id"] in ids or _text_key_0_1(row["text"]) in texts or (row.get("image") in files and not row["borrowed"])
    )


def split_rows_0_2(rows: Sequence[Row], seed: int) -> list[Row]:
    """The rows with their split in 0.2.0, where any equal letters, however few, or near hashes linked two rows."""
    linked_by = rows[0].get(LINKED_BY)
    if "split" in rows[0]:
        held_out = [row for row in rows if row["split"] != "train" and linked_by != BY_NOTHING]
        is_held_out = matcher_0_2(held_out, by_text_alone=linked_by == BY_TEXT)
        return [row for row in rows if row["split"] != "train" or not is_held_out(row)]
    images = own_image_groups(rows, image_groups_0_2)
    texts = [letters_key(found[0]) if (found := completions_of(row)) else place for place, row in enumerate(rows)]
    groups = linked_groups(texts) if linked_by == BY_TEXT else linked_groups(texts, images)
    return split_by_groups(rows, groups, seed, list(zip(map(_example_key_0_2, rows), images, strict=True)))


def image_groups_0_2(paths: Sequence[str]) -> list[int]:
    """A number for each image, shared by those whose perceptual hashes are near."""
    hashes = perceptual_hashes(paths)
    linked, distinct = DisjointSet(hashes), np.array(list(set(hashes)), dtype=np.uint64)
    for value in distinct.tolist():
        for other in near_hashes(value, distinct):
            linked.merge(value, other)
    return [linked[value] for value in hashes]


def matcher_0_2(examples: Iterable[Row], by_text_alone: bool = False) -> Callable[[Row], bool]:
    """0.2.0's test of whether a row is one of the `examples`: by its letters, its image's hash or its id."""
    rows = list(examples)
    texts = {letters_key(text) for row in rows for text in completions_of(row)}
    rows = [] if by_text_alone else rows
    hashes = np.array(perceptual_hashes([row["image"] for row in rows if has_own_image(row)]), dtype=np.uint64)
    ids = {name for row in rows for name in network_ids(row)}
    return lambda row: bool(
        texts.intersection(map(letters_key, completions_of(row)))
        or (has_own_image(row) and near_hashes(perceptual_hashes([row["image"]])[0], hashes))
        or ids & network_ids(row)
    )


def _split_rows_0_1(rows: Sequence[Row], seed: int) -> list[Row]:
    return split_by_groups(rows, [_text_key_0_1(row["text"]) for row in rows], seed)


def _text_key_0_1(text: str) -> str:
    """Unlike `text_key`, it drops vowel signs and emoji, and so joins more texts."""

    def letters(part: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", part).casefold())

    return letters(compared_part(text, re.compile(r"#\s*\w*"), letters)) or text.strip()


def _example_key_0_2(row: Row) -> Hashable:
    def letters_and_emoji(text: str) -> str:
        return letters_key(text) + copy_key(text).removeprefix(text_key(text))

    if not row.get("text"):
        return row["id"]
    return letters_and_emoji(row["text"]), letters_and_emoji(str(row.get("target") or row.get("label")))
