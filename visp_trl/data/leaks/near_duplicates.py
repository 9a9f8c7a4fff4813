"""Tell which posts are alike: by their text, their picture or their id on a social network."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.leaks.image_copies import copies_of, image_signatures, recorded_in
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import fold, is_blank
from visp_trl.data.text import letters_key, spaced_words, text_key
from visp_trl.storage import file_digest

LINKED_BY = "linked_by"
"""The column in which `visp prepare` notes that the user asked for a laxer split."""

# Any two tables may both have a `1` or a `post-7`. Only a number as long as a network's ids names one post.
_NETWORK_ID = re.compile(r"\b[1-9]\d{11,}(?:_\d+)?\b")
_SHORT_ANSWER_WORDS, _SHORT_COMMENT_WORDS = 5, 3
_NO_QUESTION = {"id", "source_ids", "split", LINKED_BY, "image", "borrowed", "text", "ocr", "caption", "objects"}


@dataclass(frozen=True)
class ExampleHashes:
    """Hashes by which a set of posts is known again. They hold no text."""

    texts: frozenset[int] = frozenset()
    pictures: frozenset[int] = frozenset()
    ids: frozenset[int] = frozenset()
    files: frozenset[str] = field(default=frozenset(), compare=False)
    """The pictures that are still at hand, so that a match can be confirmed on their pixels. They are never saved."""

    @classmethod
    def of(cls, posts: Iterable[Row]) -> Self:
        rows = list(posts)
        files = [row["image"] for row in rows if has_own_image(row)]
        keys = (
            key for row in rows for text in completions_of(row) for key in (text_key(text), completion_key(text, row))
        )
        ids = (name for row in rows for name in network_ids(row))
        return cls(frozenset(map(_hash, keys)), frozenset(image_signatures(files)), frozenset(ids), frozenset(files))

    def __or__(self, other: Self) -> Self:
        return type(self)(**{name: marks | getattr(other, name) for name, marks in vars(self).items()})

    def match(self, rows: Sequence[Row], *, by_text_alone: bool = False) -> list[bool]:
        """Whether each row has the text, the picture or the id of one of the posts."""
        if by_text_alone:
            return [self._has_comment_of(row) for row in rows]
        paths = [row["image"] for row in rows if has_own_image(row)]
        seen = {path for path, is_near in zip(paths, self.shows(paths), strict=True) if is_near}
        return [
            self._has_comment_of(row)
            or (has_own_image(row) and row["image"] in seen)
            or not self.ids.isdisjoint(network_ids(row))
            for row in rows
        ]

    def shows(self, paths: Sequence[str]) -> list[bool]:
        """Whether each image is a copy of the picture of one of the posts."""
        recorded = recorded_in(self.pictures.difference(image_signatures(list(self.files))), paths)
        return [any(found) for found in zip(copies_of(self.files, paths), recorded, strict=True)]

    def _has_comment_of(self, row: Row) -> bool:
        for text in completions_of(row):
            if _hash(completion_key(text, row)) in self.texts:
                return True
            # Releases before 0.3.0 stored this key of a text, and a picture's hash, but no question.
            if _hash(letters_key(text)) in self.texts and (
                not _is_answer(text, row) or image_signatures([row["image"]])[0] % 2**64 in self.pictures
            ):
                return True
        return False


def completion_key(text: str, row: Row) -> str:
    """Equal for copies of a comment. A short answer to another picture or question is no copy."""
    return repr((text_key(text), file_digest(row["image"]), question(row))) if _is_answer(text, row) else text_key(text)


def question(row: Row) -> tuple[tuple[str, str], ...]:
    """All that a prompt may ask about the row's picture. Any of the user's columns can be in a template."""
    cells = {
        fold(name): " ".join(str(cell).casefold().split())
        for name, cell in row.items()
        if not (name in _NO_QUESTION or name.startswith("_") or name.endswith("_extractor") or is_blank(cell))
    }
    return tuple(sorted(cells.items()))


def is_short(text: str, row: Row) -> bool:
    """Whether many rows may say it by chance. Beside a target it is a comment, which a few words make its writer's."""
    return len(spaced_words(text)) <= (_SHORT_COMMENT_WORDS if row.get("target") else _SHORT_ANSWER_WORDS)


def _is_answer(text: str, row: Row) -> bool:
    return has_own_image(row) and is_short(text, row)


def completions_of(row: Row) -> list[str]:
    """Those that a model would learn to write. One stock `rejected` would link every row, so it is not among them."""
    return [row[name] for name in ("text", "chosen") if row.get(name) and isinstance(row[name], str)]


def has_own_image(row: Row) -> bool:
    """A borrowed picture says nothing about its row."""
    return bool(row.get("image")) and row.get("borrowed") is not True


def linked_groups(*keys: Iterable[Hashable]) -> list[int]:
    """A number for each row, shared by rows that are joined, directly or not, by an equal value in any of `keys`."""
    columns = [list(column) for column in keys]
    linked = DisjointSet(range(len(columns[0])))
    for column in columns:
        first: dict[Hashable, int] = {}
        for index, key in enumerate(column):
            linked.merge(first.setdefault(key, index), index)
    return [linked[index] for index in range(len(columns[0]))]


def network_ids(row: Row) -> set[int]:
    names = [row.get("id"), row.get("source_ids"), Path(row["image"]).stem if has_own_image(row) else ""]
    return {_hash(number) for number in _NETWORK_ID.findall(" ".join(map(str, names)))}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])
