"""Find near-duplicate rows, by their text, their image or their id on a social network."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.leaks.image_copies import copies_of, image_signatures, recorded_in
from visp_trl.data.rows import LINKED_BY, Row, completions_of, has_own_image
from visp_trl.data.tables.cells import fold, is_blank
from visp_trl.data.text import letters_key, spaced_words, text_key
from visp_trl.storage import file_digest

# Any two tables may both have a `1` or a `post-7`. Only a number as long as a network's ids names one row.
_NETWORK_ID = re.compile(r"\b[1-9]\d{11,}(?:_\d+)?\b")
_SHORT_ANSWER_WORDS, _SHORT_FREE_TEXT_WORDS = 5, 3
_NO_QUESTION = {"id", "source_ids", "split", LINKED_BY, "image", "borrowed", "text", "ocr", "caption", "objects"}


@dataclass(frozen=True)
class ExampleHashes:
    """Hashes by which near-duplicates of a set of rows are recognised. The fields are named as in `learnt.json`."""

    texts: frozenset[int] = frozenset()
    pictures: frozenset[int] = frozenset()
    ids: frozenset[int] = frozenset()
    files: frozenset[str] = field(default=frozenset(), compare=False)
    """The images that are still at hand, so that a match can be confirmed on their pixels. They are never saved."""

    @classmethod
    def of(cls, examples: Iterable[Row]) -> Self:
        """Hash the completions, images and ids of the examples."""
        rows = list(examples)
        files = [row["image"] for row in rows if has_own_image(row)]
        completions = [(text, row) for row in rows for text in completions_of(row)]
        keys = (key for text, row in completions for key in (text_key(text), completion_key(text, row)))
        ids = (name for row in rows for name in network_ids(row))
        return cls(frozenset(map(_hash, keys)), frozenset(image_signatures(files)), frozenset(ids), frozenset(files))

    def __or__(self, other: Self) -> Self:
        return type(self)(**{name: hashes | getattr(other, name) for name, hashes in vars(self).items()})

    def match(self, rows: Sequence[Row], *, by_text_alone: bool = False) -> list[bool]:
        """Whether each row has the text, the image or the id of one of the hashed rows."""
        if by_text_alone:
            return [self._has_completion_of(row) for row in rows]
        paths = [row["image"] for row in rows if has_own_image(row)]
        seen = {path for path, is_near in zip(paths, self.shows(paths), strict=True) if is_near}
        return [
            self._has_completion_of(row)
            or (has_own_image(row) and row["image"] in seen)
            or not self.ids.isdisjoint(network_ids(row))
            for row in rows
        ]

    def shows(self, paths: Sequence[str]) -> list[bool]:
        """Whether each image is a copy of the image of one of the hashed rows."""
        recorded = recorded_in(self.pictures.difference(image_signatures(list(self.files))), paths)
        return [any(found) for found in zip(copies_of(self.files, paths), recorded, strict=True)]

    def _has_completion_of(self, row: Row) -> bool:
        for text in completions_of(row):
            if _hash(completion_key(text, row)) in self.texts:
                return True
            # A record may hold only a text's letters and an image's perceptual hash, with no question.
            if _hash(letters_key(text)) in self.texts and (
                not _is_answer(text, row) or image_signatures([row["image"]])[0] % 2**64 in self.pictures
            ):
                return True
        return False


def completion_key(text: str, row: Row) -> str:
    """A key that is equal for copies of a completion. A short answer to another image or question is no copy."""
    return repr((text_key(text), file_digest(row["image"]), question(row))) if _is_answer(text, row) else text_key(text)


def question(row: Row) -> tuple[tuple[str, str], ...]:
    """All that a prompt may ask about the row's image. Any of the user's columns can be in a template."""
    cells = {
        fold(name): " ".join(str(cell).casefold().split())
        for name, cell in row.items()
        if not (name in _NO_QUESTION or name.startswith("_") or name.endswith("_extractor") or is_blank(cell))
    }
    return tuple(sorted(cells.items()))


def is_short(text: str, row: Row) -> bool:
    """Whether many rows may have this text by chance. A row with a target has free text, where fewer words suffice."""
    return len(spaced_words(text)) <= (_SHORT_FREE_TEXT_WORDS if row.get("target") else _SHORT_ANSWER_WORDS)


def _is_answer(text: str, row: Row) -> bool:
    return has_own_image(row) and is_short(text, row)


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
    """Hashes of the social network ids in the row's ids and in its image's name."""
    names = [row.get("id"), row.get("source_ids"), Path(row["image"]).stem if has_own_image(row) else ""]
    return {_hash(number) for number in _NETWORK_ID.findall(" ".join(map(str, names)))}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])
