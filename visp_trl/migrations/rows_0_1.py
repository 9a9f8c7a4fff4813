"""The rows on which a run of 0.1.0 trained, leaks and all, so that it resumes exactly and its leaks are known."""

import json
import random
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from visp_trl.data.examples import COLUMNS, REQUIRED
from visp_trl.data.rows import Row, clean_rows
from visp_trl.data.splits import Splits, assign_splits
from visp_trl.data.tables.reading import Record, read_table
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.tables.user_split import without_inferred_splits
from visp_trl.data.text import EMOJI_CODE
from visp_trl.migrations.cells import as_released
from visp_trl.sarcasm.dip import data
from visp_trl.sarcasm.extra_text import MAX_WORDS, as_posts, content_phrases

_RECORD = "_record"


def read_posts(source: str | Path, columns: Mapping[str, str], skip_bad_rows: bool) -> list[Row]:
    with without_inferred_splits():
        records = as_released(read_table(source, REQUIRED, COLUMNS, columns))
    return _as_typed(records, lambda: clean_rows(records, REQUIRED, skip_bad_rows=skip_bad_rows))


def split_posts(rows: Sequence[Row], seed: int) -> Splits:
    """The table's own split as it is, or one by text alone."""
    if "split" not in rows[0]:
        splits = assign_splits([_text_key(row["text"]) for row in rows], seed)
        rows = [row | {"split": split} for row, split in zip(rows, splits, strict=True)]
    return released_datasets(rows)


def released_datasets(rows: Sequence[Row]) -> Splits:
    """Up to 0.2.0, a column had one type: Arrow padded objects and retyped numbers, and anything else became text."""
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


def detector_data(
    source: str | Path, images: str | None, held_out: Iterable[Row], *, seed: int, borrow: bool, skip_bad_rows: bool
) -> Splits:
    """Any picture in the folder may be borrowed, and only the training split loses the `held_out` posts."""
    with without_inferred_splits():
        records = as_released(data.read_labelled(source, images))
    if borrow and (missing := data.without_image(records)):
        pool, choice = data.usable_images(data.lending_folder(missing, images)), random.Random(seed).choice
        for record in missing:
            record.cells.update(image=choice(pool), borrowed=True)
    rows = _as_typed(records, lambda: data.labelled_rows(records, skip_bad_rows))
    splits, is_held_out = split_posts(rows, seed), _matcher(held_out)
    return replace(splits, train=[row for row in splits.train if not is_held_out(row)])


def extra_posts(source: str, posts: Mapping[str, Sequence[Row]], seed: int) -> list[Row]:
    is_known = _matcher(post for split in posts.values() for post in split)
    with without_inferred_splits():
        records = as_released(data.read_texts(source))
    texts = data.sarcastic_training(_as_typed(records, lambda: data.labelled_rows(records)))
    return as_posts([row for row in texts if not is_known(row)], posts["train"], seed, _subjects)


def _as_typed(records: Sequence[Record], clean: Callable[[], list[Row]]) -> list[Row]:
    """The cleaned rows, with their non-breaking spaces and invisible characters still in them."""
    for index, record in enumerate(records):
        record.cells[_RECORD] = index
    rows = clean()
    for row in rows:
        cells = records[row.pop(_RECORD)].cells
        row |= {name: str(cells[name]).strip() for name in ("target", "text", "ocr", "caption") if cells.get(name)}
    return rows


def _subjects(text: str) -> list[str]:
    tokens = re.findall(r"<\w+>|[\w']+|\S", text) if len(text.split()) <= MAX_WORDS else []
    return content_phrases(tokens, str.isalpha)


def _text_key(text: str) -> str:
    """It drops vowel signs and emoji, so it joins posts that today's keeps apart."""

    def letters(part: str) -> str:
        return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", part).casefold())

    plain = EMOJI_CODE.sub(" ", text.replace("<user>", "@user"))
    end = len(plain)
    for tag in reversed(list(re.finditer(r"#\s*\w*", plain))):
        if letters(plain[tag.end() : end]):
            break
        end = tag.start()
    return letters(plain[:end]) or letters(plain) or text.strip()


def _matcher(posts: Iterable[Row]) -> Callable[[Row], bool]:
    """Whether a row is one of `posts`, by any id, by image file or by text."""
    ids, files, texts = set(), set(), set()
    for post in posts:
        ids |= {post["id"], Path(post["image"]).stem, *(post.get("source_ids") or ())}
        files.add(post["image"])
        texts.add(_text_key(post["text"]))
    ids = {name for name in ids if not name.startswith("row-")}
    return lambda row: (
        row["id"] in ids or _text_key(row["text"]) in texts or (row.get("image") in files and not row["borrowed"])
    )
