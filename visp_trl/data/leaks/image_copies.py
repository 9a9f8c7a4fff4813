"""Tell a resized or recompressed copy of a picture from another picture with the same layout."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from scipy.ndimage import gaussian_filter
from tqdm.auto import tqdm

from visp_trl.data.images import load_image, pixel_digest
from visp_trl.errors import UserError
from visp_trl.storage import cache_dir, file_digest, read_json, write_json

# A mark is ten words of 64 bits: a digest of the pixels, eight words of detail, and a perceptual hash.
_WORDS, _DIGEST, _DETAIL, _HASH = 10, 0, slice(1, 9), 9
_MIN_SET_BITS = 24
_MAX_HASH_DISTANCE = 8
_MAX_DISTANCE_OF_HASH_ALONE = 4
_MAX_DETAIL_DISTANCE, _SURE_DETAIL_DISTANCE, _DETAIL_NOISE = 128, 24, 8
_DETAIL_SIDE, _COMPARED_SIDE, _COLOUR_SIDE = 32, 512, 12
# Levels of 255.
_NOISE, _MAX_COLOUR_CHANGE, _MAX_CHANGE_IN_DOCUMENTS = 20, 40, 70
# Thousands of forms may have one layout, so each is compared only with the likeliest few.
_MOST_COMPARED = 4


class _Look(NamedTuple):
    mark: int
    is_document: bool
    """Whether it is mostly background, as a scan or a screenshot is. A hash then sees little but the layout."""


_looks_by_digest: dict[str, _Look] = {}


def image_signatures(paths: Sequence[str]) -> list[int]:
    """For each image, the hashes by which it is known again without its pixels."""
    return [look.mark for look in _looks(paths)]


def perceptual_hashes(paths: Sequence[str]) -> list[int]:
    """Each image's 64-bit perceptual hash, which is all that releases before 0.3.0 compared and stored."""
    return [mark % 2**64 for mark in image_signatures(paths)]


def near_hashes(value: int, hashes: np.ndarray) -> list[int]:
    """Those that such a release took for the same picture."""
    return hashes[np.bitwise_count(hashes ^ np.uint64(value)) <= _MAX_DISTANCE_OF_HASH_ALONE].tolist()


def image_groups(paths: Sequence[str]) -> list[int]:
    """A number for each image, shared by copies of one picture."""
    marks = image_signatures(paths)
    files, linked = dict(sorted(zip(marks, paths, strict=True))), DisjointSet(marks)
    for mark, other in _likely_copies(files, files):
        if not linked.connected(mark, other) and _same_pixels(files[mark], files[other]):
            linked.merge(mark, other)
    return [linked[mark] for mark in marks]


def copies_of(originals: Collection[str], paths: Sequence[str]) -> list[bool]:
    """Whether each image is a copy of one of the `originals`."""
    if not originals:
        return [False] * len(paths)
    marks = image_signatures(paths)
    files = dict(zip(marks, paths, strict=True))
    known = dict(sorted(zip(image_signatures(list(originals)), originals, strict=True)))
    found = set(known)
    for mark, other in _likely_copies(files.keys() - found, known):
        if mark not in found and _same_pixels(files[mark], known[other]):
            found.add(mark)
    return [mark in found for mark in marks]


def recorded_in(marks: Collection[int], paths: Sequence[str]) -> list[bool]:
    """Whether each image is a copy of a picture of which only the mark is left."""
    if not marks:
        return [False] * len(paths)
    whole = _as_words([mark for mark in marks if mark >> 64])
    hashes_alone = np.array([mark for mark in marks if not mark >> 64], dtype=np.uint64)

    @cache
    def is_recorded(look: _Look) -> bool:
        near = near_hashes(look.mark % 2**64, hashes_alone)
        if look.mark in marks or look.mark % 2**64 in marks or (near and not look.is_document):
            return True
        for place, distance in _nearest(_as_words([look.mark])[0], whole)[:1]:
            is_photo_copy = not look.is_document and near_hashes(look.mark % 2**64, whole[[place], _HASH])
            # Where recorded pictures are as like one another as this one is like them, its mark proves nothing.
            rivals = _nearest(whole[place], whole)[:1]
            stands_out = all(2 * distance + _DETAIL_NOISE < apart for _, apart in rivals)
            return bool(is_photo_copy or distance <= _SURE_DETAIL_DISTANCE) and stands_out
        return False

    return [is_recorded(look) for look in _looks(paths)]


def _as_words(marks: Collection[int]) -> np.ndarray:
    packed = b"".join(mark.to_bytes(8 * _WORDS) for mark in marks)
    return np.asfortranarray(np.frombuffer(packed, ">u8").reshape(-1, _WORDS), dtype=np.uint64)


def _nearest(mark: np.ndarray, others: np.ndarray) -> list[tuple[int, int]]:
    """The places of the other pictures that may be this one, and their distances in detail, nearest first."""
    places = np.flatnonzero(np.bitwise_count(others[:, _HASH] ^ mark[_HASH]) <= _MAX_HASH_DISTANCE)
    places = places[others[places, _DIGEST] != mark[_DIGEST]]
    distances = np.bitwise_count(others[places, _DETAIL] ^ mark[_DETAIL]).sum(axis=1)
    nearest = np.argsort(distances, kind="stable")[:_MOST_COMPARED]
    return [(int(places[at]), int(distances[at])) for at in nearest if distances[at] <= _MAX_DETAIL_DISTANCE]


def _likely_copies(marks: Collection[int], originals: Collection[int]) -> Iterator[tuple[int, int]]:
    listed, words = list(originals), _as_words(originals)
    for mark, own in zip(tqdm(marks, desc="Comparing images", delay=2, leave=False), _as_words(marks), strict=True):
        yield from ((mark, listed[place]) for place, _ in _nearest(own, words))


def _same_pixels(path: str, other: str) -> bool:
    """Resizing and compression change many pixels a little. Another date or total changes a few pixels much."""
    images = [_reduced(name, file_digest(name)) for name in (path, other)]
    if _changes(images, (_COLOUR_SIDE, _COLOUR_SIDE)).max() > _MAX_COLOUR_CHANGE:
        return False
    width, height = (max(min(sides) // 2, 1) for sides in zip(*(image.size for image in images), strict=True))
    changes = _changes([image.convert("L") for image in images], (width, height))
    limit = _NOISE + 3 * np.percentile(changes, 99)
    if all(look.is_document for look in _looks([path, other])):  # two scans differ a little at every letter, too
        limit = min(limit, _MAX_CHANGE_IN_DOCUMENTS)
    return bool(changes.max() <= limit)


def _changes(images: Sequence[Image.Image], size: tuple[int, int]) -> np.ndarray:
    first, second = (np.asarray(image.resize(size, Image.Resampling.BILINEAR), dtype=np.int16) for image in images)
    return np.abs(first - second)


@lru_cache(maxsize=64)
def _reduced(path: str, content: str) -> Image.Image:
    """`content` keeps a file that has changed from being found in the cache."""
    image = load_image(path)
    image.thumbnail((_COMPARED_SIDE, _COMPARED_SIDE))
    return image


def _looks(paths: Sequence[str]) -> list[_Look]:
    """Kept in memory and on disk by the file's content."""
    digests = {path: file_digest(path) for path in dict.fromkeys(paths)}
    if unknown := {key: path for path, key in digests.items() if key not in _looks_by_digest}:
        _looks_by_digest.update(_stored_looks(unknown))
    return [_looks_by_digest[digests[path]] for path in paths]


def _stored_looks(paths: dict[str, str]) -> dict[str, _Look]:
    store, known = cache_dir("pictures") / "marks.json", {}
    with suppress(OSError, ValueError, TypeError, AttributeError, UserError):  # a damaged store is made again
        known = {key: _Look(int(mark), flag) for key, (mark, flag) in read_json(store).items()}
    if new := [key for key in paths if key not in known]:
        for key in tqdm(new, desc="Hashing images", delay=2, leave=False):
            known[key] = _look(load_image(paths[key]))
        write_json(store, known)
    return {key: known[key] for key in paths}


def _look(image: Image.Image) -> _Look:
    from imagehash import phash

    value, detail = int(str(phash(image)), 16), bytes(64)
    if value.bit_count() >= _MIN_SET_BITS:
        detail = _detail(image)
    else:  # Half the bits are set, unless the picture is too plain to decide them. All such pictures would be alike.
        colours = np.asarray(image.resize((4, 4), Image.Resampling.BOX))
        shades = (colours if (colours == colours[0, 0]).all() else colours // 16).tobytes().hex()
        value = int.from_bytes(hashlib.sha256(shades.encode()).digest()[:8])
    grey = np.asarray(image.resize((128, 128), Image.Resampling.NEAREST).convert("L"), dtype=np.int16)
    mark = bytes.fromhex(pixel_digest(image))[:8] + detail + value.to_bytes(8)
    return _Look(int.from_bytes(mark), bool(np.median(np.abs(grey - np.median(grey))) <= _NOISE // 2))


def _detail(image: Image.Image) -> bytes:
    """512 signs of random sums of the picture's edges. The more alike two pictures are, the more signs they share."""
    small = np.asarray(image.resize((_DETAIL_SIDE, _DETAIL_SIDE), Image.Resampling.LANCZOS), dtype=np.float32)
    return np.packbits(_random_signs() @ (small - gaussian_filter(small, (2, 2, 0))).ravel() > 0).tobytes()


@cache
def _random_signs() -> np.ndarray:
    """From a hash, since marks are stored and NumPy's generators may change."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"detail").digest(64 * 3 * _DETAIL_SIDE**2), np.uint8))
    return bits.reshape(512, -1).astype(np.float32) * 2 - 1
