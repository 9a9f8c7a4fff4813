"""Tell which posts are alike: by their text, their picture or their id on a social network."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from tqdm.auto import tqdm

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.data.text import text_key
from visp_trl.errors import UserError
from visp_trl.storage import cache_dir, file_digest, read_json, write_json

MAX_HASH_DISTANCE = 4
_MIN_SET_BITS = 24

# Any two tables may both have a `1` or a `post-7`. Only a number as long as a network's ids names one post.
_NETWORK_ID = re.compile(r"\b[1-9]\d{11,}(?:_\d+)?\b")
_hashes_by_digest: dict[str, int] = {}


@dataclass(frozen=True)
class Marks:
    """Hashes by which a set of posts is known again. They hold no text."""

    texts: frozenset[int] = frozenset()
    pictures: frozenset[int] = frozenset()
    ids: frozenset[int] = frozenset()

    @classmethod
    def of(cls, posts: Iterable[Row]) -> Self:
        rows = list(posts)
        return cls(
            frozenset(_hash(text_key(text)) for row in rows for text in comments_of(row)),
            frozenset(picture_hashes([row["image"] for row in rows if has_own_picture(row)])),
            frozenset(name for row in rows for name in _network_ids(row)),
        )

    def __or__(self, other: Self) -> Self:
        return type(self)(self.texts | other.texts, self.pictures | other.pictures, self.ids | other.ids)

    def match(self, rows: Sequence[Row], *, by_text_alone: bool = False) -> list[bool]:
        """Whether each row has the text, the picture or the id of one of the posts."""
        if by_text_alone:
            return type(self)(self.texts).match(rows)
        paths = [row["image"] for row in rows if has_own_picture(row)]
        seen = {path for path, is_near in zip(paths, self.shows(paths), strict=True) if is_near}
        return [
            any(_hash(text_key(text)) in self.texts for text in comments_of(row))
            or (has_own_picture(row) and row["image"] in seen)
            or not self.ids.isdisjoint(_network_ids(row))
            for row in rows
        ]

    def shows(self, paths: Sequence[str]) -> list[bool]:
        """Whether each image looks like the picture of one of the posts."""
        if not (self.pictures and paths):
            return [False] * len(paths)
        hashes = picture_hashes(paths)
        near = {value for value, _ in _near_pairs(set(hashes), self.pictures)}
        return [value in near for value in hashes]


def comments_of(row: Row) -> list[str]:
    """Those that a model would learn to write. One stock `rejected` would link every row, so it is not among them."""
    return [row[name] for name in ("text", "chosen") if row.get(name) and isinstance(row[name], str)]


def has_own_picture(row: Row) -> bool:
    """A borrowed picture says nothing about its row."""
    return bool(row.get("image")) and row.get("borrowed") is not True


def picture_groups(paths: Sequence[str]) -> list[int]:
    """A number for each image, shared by those whose 64-bit perceptual hashes are linked by few differing bits."""
    hashes = picture_hashes(paths)
    linked = DisjointSet(hashes)
    for value, other in _near_pairs(set(hashes), set(hashes)):
        linked.merge(value, other)
    return [linked[value] for value in hashes]


def linked_groups(*keys: Iterable[Hashable]) -> list[int]:
    """A number for each row, shared by rows that are joined, directly or not, by an equal value in any of `keys`."""
    columns = [list(column) for column in keys]
    linked = DisjointSet(range(len(columns[0])))
    for column in columns:
        first: dict[Hashable, int] = {}
        for index, key in enumerate(column):
            linked.merge(first.setdefault(key, index), index)
    return [linked[index] for index in range(len(columns[0]))]


def picture_hashes(paths: Sequence[str]) -> list[int]:
    """Each image's perceptual hash, kept in memory and on disk by the file's content."""
    digests = {path: file_digest(path) for path in dict.fromkeys(paths)}
    if unknown := {key: path for path, key in digests.items() if key not in _hashes_by_digest}:
        _hashes_by_digest.update(_stored_hashes(unknown))
    return [_hashes_by_digest[digests[path]] for path in paths]


def _stored_hashes(paths: dict[str, str]) -> dict[str, int]:
    store, known = cache_dir("pictures") / "phash.json", {}
    with suppress(OSError, ValueError, TypeError, AttributeError, UserError):  # a damaged store is made again
        known = {key: int(value) for key, value in read_json(store).items()}
    if new := [key for key in paths if key not in known]:
        for key in tqdm(new, desc="Hashing images", delay=2, leave=False):
            known[key] = _picture_hash(paths[key])
        write_json(store, known)
    return {key: known[key] for key in paths}


def _picture_hash(path: str) -> int:
    from imagehash import phash

    image = load_image(path)
    value = int(str(phash(image)), 16)
    if value.bit_count() >= _MIN_SET_BITS:
        return value
    # Half the bits are set, unless the picture is too plain to decide them. All such pictures would be alike.
    colours = np.asarray(image.resize((4, 4), Image.Resampling.BOX))
    return _hash((colours if (colours == colours[0, 0]).all() else colours // 16).tobytes().hex())


def _near_pairs(hashes: Collection[int], others: Collection[int]) -> Iterator[tuple[int, int]]:
    # Two hashes within d bits agree on one of d + 1 bands, so only those that share a band are compared.
    width = -(-64 // (MAX_HASH_DISTANCE + 1))
    for shift in range(0, 64, width):
        buckets = defaultdict(list)
        for other in others:
            buckets[other >> shift & (1 << width) - 1].append(other)
        arrays = {band: np.array(bucket, dtype=np.uint64) for band, bucket in buckets.items()}
        for value in hashes:
            if (array := arrays.get(value >> shift & (1 << width) - 1)) is not None:
                for other in array[np.bitwise_count(array ^ np.uint64(value)) <= MAX_HASH_DISTANCE].tolist():
                    yield value, other


def _network_ids(row: Row) -> set[int]:
    names = [row.get("id"), row.get("source_ids"), Path(row["image"]).stem if has_own_picture(row) else ""]
    return {_hash(number) for number in _NETWORK_ID.findall(" ".join(map(str, names)))}


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])
