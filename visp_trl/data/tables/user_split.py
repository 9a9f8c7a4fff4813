"""Infer the user's split from the names of files, folders or columns, and refuse what is ambiguous."""

import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Any

from visp_trl.data.tables.cells import Cells, id_key, is_blank
from visp_trl.errors import UserError
from visp_trl.scopes import set_to

logger = logging.getLogger(__name__)

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "development"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = {
    **SPLIT_NAMES,
    **dict.fromkeys(("trn", "trainval"), "train"),
    "minival": "validation",
    **dict.fromkeys(("tst", "holdout", "heldout", "testmini", "minitest", "testdev", "devtest"), "test"),
}
_FILLERS = ("set", "sets", "data", "dataset", "split", "images", "imgs", "photos", "pictures", "public", "private")
_JOINED = re.compile(rf"({'|'.join(_WORDS)})(?:{'|'.join(_FILLERS)})")
_NEGATIONS = {"no", "not", "non"}

_HELD_OUT = {"validation", "test"}
_CONTENT = {
    *("id", "image", "split", "target", "text", "ocr", "caption", "objects"),
    *("prompt", "completion", "chosen", "rejected"),
}
_SPLIT_TITLES = {"subset", "partition", "fold", "phase", "usage", "stage", "mode", "group"}
_AROUND_A_SWITCH = {
    *("is", "in", "for", "use", "used", "only", "or", "flag", "mask", "indicator"),
    *("image", "img", "photo", "picture", "row", "post", "sample", "example"),
}
_SWITCHES = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", ""), False),
}
_ADD_A_COLUMN = "add a `split` column that says train, validation or test"
_is_inference_off = ContextVar("is_inference_off", default=False)


def _name_words(name: str) -> list[str]:
    """The words of a name, without numbers and fillers such as `set`: `posts` and `test` for `postsTest_2024`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    found = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]out", r"\1out", spaced))
    return [joined[1] if (joined := _JOINED.fullmatch(word)) else word for word in found if word not in _FILLERS]


def _splits_mentioned(name: str) -> set[str]:
    """Every split that a word of the name stands for."""
    return {_WORDS[word] for word in _name_words(name) if word in _WORDS}


def _other_words(name: str) -> tuple[str, ...]:
    """What the name says beside its split."""
    return tuple(word for word in _name_words(name) if word not in _WORDS)


def split_mentioned(name: str) -> str | None:
    """The one split in a name such as `posts_test` or `validation_matched`."""
    splits = _splits_mentioned(name)
    return splits.pop() if len(splits) == 1 and _NEGATIONS.isdisjoint(_other_words(name)) else None


def split_named(name: str) -> str | None:
    """The split of a name that says nothing else, such as `Test set`, `val2017` or `holdout`."""
    return None if _other_words(name) else split_mentioned(name)


@contextmanager
def without_inferred_splits() -> Iterator[None]:
    """Within this context, only a `split` column, or a file or folder with exactly a split's name, gives a split."""
    with set_to(_is_inference_off, True):
        yield


def has_split(rows: Iterable[Cells]) -> bool:
    """Whether any of the rows names its split."""
    return any(not is_blank(row.get("split")) for row in rows)


def infer_split(tables: Mapping[str, Sequence[Cells]]) -> None:
    """Fill in the `split` of the rows, in place. `tables` maps each table's path to its rows, of which it has some."""
    if _is_inference_off.get():
        return
    unsplit = [name for name, rows in tables.items() if not has_split(rows)]
    for name, split in splits_of_tables(list(tables), unsplit).items():
        _mark(tables[name], [split] * len(tables[name]), f"the name of {name}")
    every = [row for rows in tables.values() for row in rows]
    if every and not has_split(every):
        source = os.path.commonpath(list(tables))
        _mark_by_column(source, every)
        if is_blank(every[0].get("split")):
            _mark_by_image_paths(source, every)
    for row in every:
        if isinstance(row.get("split"), str):
            row["split"] = split_mentioned(row["split"]) or row["split"]


def check_all_or_none_split(tables: Mapping[str, Sequence[Cells]]) -> None:
    """Refuse a source in which only some tables have a split."""
    split = [name for name, rows in tables.items() if has_split(rows)]
    if split and (unsplit := [name for name in tables if name not in split]):
        raise UserError(
            f"{split[0]} has a split, and {', '.join(unsplit)} has none. Name each "
            "file for its split (train, validation or test), give it a `split` column, or move it out of the folder."
        )


def splits_of_tables(paths: Sequence[str], unsplit: Sequence[str]) -> dict[str, str]:
    """The split of each `unsplit` table, if the paths differ by splits, as posts_train.csv and posts_test.csv do."""
    if len(set(paths)) < 2 or not unsplit or _is_inference_off.get():
        return {}
    absolute = {path: Path(path).absolute() for path in paths}
    shared = os.path.commonpath(list(absolute.values()))
    names = {path: str(whole.relative_to(shared).parent / whole.stem) for path, whole in absolute.items()}
    splits = {path: split_mentioned(names[path]) for path in paths}
    training = {_other_words(names[path]) for path in paths if splits[path] == "train"}
    if not (held_out := [path for path in paths if _splits_mentioned(names[path]) & _HELD_OUT]):
        # What stands in the place of `train`, as in posts_unseen.csv beside posts_train.csv, may be a split too.
        others = {path: set(_other_words(names[path])) for path in unsplit if not splits[path]}
        held_out = [path for path, words in others.items() if any(map(words.issuperset, training - {()}))]
    if not held_out:
        return {}
    topics = {_other_words(names[path]) for path in held_out if path in unsplit} - {()}
    if all(splits[path] for path in unsplit) and (topics <= training or () in training):
        return {path: str(splits[path]) for path in unsplit}
    if doubted := [path for path in held_out if path in unsplit]:
        raise UserError(
            f"The name of {doubted[0]} may mean that its rows are held out, but the names of the other tables do not "
            "show it. Name each for its split, as in posts_train.csv and posts_test.csv, or take that word out of it."
        )
    return {}


def _mark(rows: Sequence[Cells], splits: Sequence[str | None], by: str) -> None:
    logger.info("The split is taken from %s.", by)
    for row, split in zip(rows, splits, strict=True):
        row["split"] = split


def _mark_by_column(source: str, rows: Sequence[Cells]) -> None:
    found = {}
    for title in dict.fromkeys(title for row in rows for title in row if title not in _CONTENT):
        cells = [row.get(title) for row in rows]
        if all(isinstance(cell, str | int | float | None) for cell in cells):
            values = ["" if is_blank(cell) else id_key(cell) for cell in cells]
            if splits := _column_splits(source, title, values):
                found[title] = splits
    # Switches such as `is_test` and `is_val` each hold out some rows.
    switches = [title for title in found if _splits_mentioned(title) & _HELD_OUT]
    if len(switches) > 1:
        marks = zip(*(found.pop(title) for title in switches), strict=True)
        found["`, `".join(switches)] = [min(row, key=("test", "validation", "train").index) for row in marks]
    if len({tuple(splits) for splits in found.values()}) > 1:
        raise UserError(
            f"The columns `{'` and `'.join(found)}` of {source} split it differently. Rename the one to follow `split`."
        )
    for title, splits in list(found.items())[:1]:
        _mark(rows, splits, f"the column `{title}`")


def _column_splits(source: str, title: str, values: Sequence[str]) -> list[str] | None:
    """The split of each row by this column, or None if the column is about something else."""
    distinct, words = set(values), _name_words(title)
    doubt = f"The column `{title}` of {source} may mark held-out rows"
    subject = " ".join(word for word in words if word not in _AROUND_A_SWITCH)
    is_on = {value: _SWITCHES.get(value.casefold(), value.casefold() == title.casefold() or None) for value in distinct}
    if (switched := split_named(subject)) and set(is_on.values()) == {True, False}:
        if "valid" in words:
            raise UserError(f"{doubt}, or sound ones. If it marks a split, {_ADD_A_COLUMN}. If not, rename it.")
        return [switched if is_on[value] else "test" if switched == "train" else "train" for value in values]
    says_split = "split" in title.casefold() or "partition" in words
    is_titled = says_split or _SPLIT_TITLES.issuperset(words)
    share_a_stem = len(distinct) <= 3 and len(set(map(_other_words, distinct))) == 1
    named = {value: (split_mentioned if is_titled or share_a_stem else split_named)(value) for value in distinct}
    if _HELD_OUT.intersection(named.values()) and (is_titled or "train" in named.values()):
        if all(named.values()):
            return [str(named[value]) for value in values]
        if is_titled or 2 * sum(bool(named[value]) for value in values) > len(values):
            odd = min(value for value in distinct if not named[value])
            raise UserError(f"{doubt}, but it also holds {odd!r}. Correct that, or {_ADD_A_COLUMN}.")
    lists_splits = len(_splits_mentioned(subject)) > 1 and not _other_words(subject)
    is_coded = lists_splits or (says_split and words in ([], ["partition"], ["id"], ["name"]))
    if (is_coded or (is_titled and "train" in named.values())) and 2 <= len(distinct) <= 3:
        raise UserError(
            f"{doubt}, but its values ({', '.join(map(repr, sorted(distinct)))}) do not say which. If it marks a "
            f"split, {_ADD_A_COLUMN}. If not, rename it."
        )
    return None


def _mark_by_image_paths(source: str, rows: Sequence[Cells]) -> None:
    cells = [row.get("image") or row.get("images") for row in rows]
    files: list[Any] = [cell[0] if cell and isinstance(cell, list) else cell for cell in cells]
    if not all(isinstance(file, str) and file and not file.startswith("data:") for file in files):
        return
    paths = [PurePath(file.replace("\\", "/")).parts for file in files]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = len(list(takewhile(lambda folders: len(set(folders)) == 1, levels)))
    named = {folder: split_named(folder) for folder in {folder for parts in paths for folder in parts[shared:-1]}}
    splits = [next(filter(None, map(named.get, parts[shared:-1])), None) for parts in paths]
    if _HELD_OUT.intersection(splits):
        if None in splits:
            held_out = next(file for file, split in zip(files, splits, strict=True) if split in _HELD_OUT)
            raise UserError(
                f"In {source}, {held_out} is in a folder for held-out images, and {splits.count(None)} others, "
                f"such as {files[splits.index(None)]}, are in no split's. Move them into a folder named train, "
                "or rename that one."
            )
        _mark(rows, splits, "the images' folders")
        return
    splits = [split_mentioned(PurePath(*parts[shared:]).with_suffix("").as_posix()) for parts in paths]
    if all(splits) and "train" in splits and _HELD_OUT.intersection(splits):
        _mark(rows, splits, "the images' names")
