"""Find near-duplicate rows, by their text, their images, their question or their id on a social network."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from scipy.cluster.hierarchy import DisjointSet

from visp_trl.data.leaks.image_copies import copies_of, image_signatures, recorded_in
from visp_trl.data.messages import is_chat, text_of
from visp_trl.data.rows import ASKED, BY_QUESTION, LINKED_BY, Row, completions_of, images_of, own_images
from visp_trl.data.tables.cells import as_text, fold, is_blank
from visp_trl.data.text import letters_key, spaced_words, text_key
from visp_trl.storage import file_digest

# Any two tables may both have a `1` or a `post-7`. Only a number as long as a network's ids names one row.
_NETWORK_ID = re.compile(r"\b[1-9]\d{11,}(?:_\d+)?\b")
_SHORT_ANSWER_WORDS, _SHORT_FREE_TEXT_WORDS = 5, 3
_NO_QUESTION = {
    *("id", "source_ids", "split", LINKED_BY),
    *("image", "images", "borrowed", "text", "ocr", "caption", "objects"),
}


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
        files = [path for row in rows for path in own_images(row)]
        completions = [(text, row) for row in rows for text in completions_of(row)]
        keys = [key for text, row in completions for key in (text_key(text), completion_key(text, row))]
        keys += filter(None, map(imageless_question, rows))
        ids = (name for row in rows for name in network_ids(row))
        return cls(frozenset(map(_hash, keys)), frozenset(image_signatures(files)), frozenset(ids), frozenset(files))

    def __or__(self, other: Self) -> Self:
        return type(self)(**{name: hashes | getattr(other, name) for name, hashes in vars(self).items()})

    def match(self, rows: Sequence[Row], *, by_text_alone: bool = False) -> list[bool]:
        """Whether each row has the text, the image or the id of one of the hashed rows."""
        if by_text_alone:
            return [self._has_text_of(row) for row in rows]
        paths = [path for row in rows for path in own_images(row)]
        seen = {path for path, is_near in zip(paths, self.shows(paths), strict=True) if is_near}
        return [
            self._has_text_of(row) or not seen.isdisjoint(own_images(row)) or not self.ids.isdisjoint(network_ids(row))
            for row in rows
        ]

    def shows(self, paths: Sequence[str]) -> list[bool]:
        """Whether each image is a copy of the image of one of the hashed rows."""
        recorded = recorded_in(self.pictures.difference(image_signatures(list(self.files))), paths)
        return [any(found) for found in zip(copies_of(self.files, paths), recorded, strict=True)]

    def _has_text_of(self, row: Row) -> bool:
        if (asked := imageless_question(row)) and _hash(asked) in self.texts:
            return True
        for text in completions_of(row):
            if _hash(completion_key(text, row)) in self.texts:
                return True
            # A record may hold only a text's letters and an image's perceptual hash, with no question.
            if _hash(letters_key(text)) in self.texts and (
                not _is_answer(text, row)
                or any(signature % 2**64 in self.pictures for signature in image_signatures(own_images(row)))
            ):
                return True
        return False


def completion_key(text: str, row: Row) -> str:
    """A key that is equal for copies of a completion. A short answer to another image or question is no copy."""
    if not _is_answer(text, row):
        return text_key(text)
    return repr((text_key(text), " ".join(map(file_digest, own_images(row))), question(row)))


def imageless_question(row: Row) -> str | None:
    """A key for the whole prompt of a row with no image. Asked again, it is the same example whatever its answer."""
    if images_of(row) or not (row.get("prompt") or row.get(ASKED)):
        return None
    turns = [text_of([turn]) for turn in row["prompt"]] if is_chat(row) else [as_text(row.get("prompt"))]
    # `text_key` would drop the signs that tell a+b from a-b.
    texts = (" ".join(text.casefold().split()).rstrip(" .?!") for text in (*turns, as_text(row.get(ASKED))))
    return repr(("question", *filter(None, texts)))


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
    limit = _SHORT_FREE_TEXT_WORDS if row.get("target") else _SHORT_ANSWER_WORDS
    return row.get(LINKED_BY) == BY_QUESTION or len(spaced_words(text)) <= limit


def _is_answer(text: str, row: Row) -> bool:
    return bool(own_images(row) or imageless_question(row)) and is_short(text, row)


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
    names = [row.get("id"), row.get("source_ids"), *(Path(path).stem for path in own_images(row))]
    return {_hash(number) for number in _NETWORK_ID.findall(" ".join(map(str, names)))}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])
