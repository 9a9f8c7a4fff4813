"""Tell a resized or recompressed copy of an image from another image with the same layout."""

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

# A signature is ten words of 64 bits: a digest of the pixels, eight words of detail, and a perceptual hash.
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


class _ImageSummary(NamedTuple):
    signature: int
    is_document: bool
    """Whether it is mostly background, as a scan or a screenshot is. A hash then sees little but the layout."""


_summaries_by_digest: dict[str, _ImageSummary] = {}


def image_signatures(paths: Sequence[str]) -> list[int]:
    """For each image, the hashes by which it is known again without its pixels."""
    return [summary.signature for summary in _summaries(paths)]


def perceptual_hashes(paths: Sequence[str]) -> list[int]:
    """Each image's 64-bit perceptual hash, which is the last word of its signature."""
    return [signature % 2**64 for signature in image_signatures(paths)]


def near_hashes(value: int, hashes: np.ndarray) -> list[int]:
    """Those of the perceptual `hashes` that are within a few bits of `value`."""
    return hashes[np.bitwise_count(hashes ^ np.uint64(value)) <= _MAX_DISTANCE_OF_HASH_ALONE].tolist()


def image_groups(paths: Sequence[str]) -> list[int]:
    """A number for each image, shared by copies of one image."""
    signatures = image_signatures(paths)
    files, linked = dict(sorted(zip(signatures, paths, strict=True))), DisjointSet(signatures)
    for signature, other in _likely_copies(files, files):
        if not linked.connected(signature, other) and _same_pixels(files[signature], files[other]):
            linked.merge(signature, other)
    return [linked[signature] for signature in signatures]


def copies_of(originals: Collection[str], paths: Sequence[str]) -> list[bool]:
    """Whether each image is a copy of one of the `originals`."""
    if not originals:
        return [False] * len(paths)
    signatures = image_signatures(paths)
    files = dict(zip(signatures, paths, strict=True))
    known = dict(sorted(zip(image_signatures(list(originals)), originals, strict=True)))
    found = set(known)
    for signature, other in _likely_copies(files.keys() - found, known):
        if signature not in found and _same_pixels(files[signature], known[other]):
            found.add(signature)
    return [signature in found for signature in signatures]


def recorded_in(signatures: Collection[int], paths: Sequence[str]) -> list[bool]:
    """Whether each image is a copy of an image of which only a signature, or only a perceptual hash, is stored."""
    if not signatures:
        return [False] * len(paths)
    whole = _as_words([signature for signature in signatures if signature >> 64])
    hashes_alone = np.array([signature for signature in signatures if not signature >> 64], dtype=np.uint64)

    @cache
    def is_recorded(summary: _ImageSummary) -> bool:
        perceptual = summary.signature % 2**64
        if summary.signature in signatures or perceptual in signatures:
            return True
        if not summary.is_document and near_hashes(perceptual, hashes_alone):
            return True
        for place, distance in _nearest(_as_words([summary.signature])[0], whole)[:1]:
            is_photo_copy = not summary.is_document and near_hashes(perceptual, whole[[place], _HASH])
            # Where recorded images are as like one another as this one is like them, its signature proves nothing.
            rivals = _nearest(whole[place], whole)[:1]
            stands_out = all(2 * distance + _DETAIL_NOISE < apart for _, apart in rivals)
            return bool(is_photo_copy or distance <= _SURE_DETAIL_DISTANCE) and stands_out
        return False

    return [is_recorded(summary) for summary in _summaries(paths)]


def _as_words(signatures: Collection[int]) -> np.ndarray:
    packed = b"".join(signature.to_bytes(8 * _WORDS) for signature in signatures)
    return np.asfortranarray(np.frombuffer(packed, ">u8").reshape(-1, _WORDS), dtype=np.uint64)


def _nearest(signature: np.ndarray, others: np.ndarray) -> list[tuple[int, int]]:
    """The places of the other images that may be this one, and their distances in detail, nearest first."""
    places = np.flatnonzero(np.bitwise_count(others[:, _HASH] ^ signature[_HASH]) <= _MAX_HASH_DISTANCE)
    places = places[others[places, _DIGEST] != signature[_DIGEST]]
    distances = np.bitwise_count(others[places, _DETAIL] ^ signature[_DETAIL]).sum(axis=1)
    nearest = np.argsort(distances, kind="stable")[:_MOST_COMPARED]
    return [(int(places[at]), int(distances[at])) for at in nearest if distances[at] <= _MAX_DETAIL_DISTANCE]


def _likely_copies(signatures: Collection[int], originals: Collection[int]) -> Iterator[tuple[int, int]]:
    candidates, words = list(originals), _as_words(originals)
    progress = tqdm(signatures, desc="Comparing images", delay=2, leave=False)
    for signature, packed in zip(progress, _as_words(signatures), strict=True):
        yield from ((signature, candidates[place]) for place, _ in _nearest(packed, words))


def _same_pixels(path: str, other: str) -> bool:
    """Whether two files show one image.

    Resizing and compression change many pixels a little. Another date or total changes a few pixels much.
    """
    images = [_reduced(name, file_digest(name)) for name in (path, other)]
    if _changes(images, (_COLOUR_SIDE, _COLOUR_SIDE)).max() > _MAX_COLOUR_CHANGE:
        return False
    width, height = (max(min(sides) // 2, 1) for sides in zip(*(image.size for image in images), strict=True))
    changes = _changes([image.convert("L") for image in images], (width, height))
    limit = _NOISE + 3 * np.percentile(changes, 99)
    # Two scans differ a little at every letter, too.
    if all(summary.is_document for summary in _summaries([path, other])):
        limit = min(limit, _MAX_CHANGE_IN_DOCUMENTS)
    return bool(changes.max() <= limit)


def _changes(images: Sequence[Image.Image], size: tuple[int, int]) -> np.ndarray:
    first, second = (np.asarray(image.resize(size, Image.Resampling.BILINEAR), dtype=np.int16) for image in images)
    return np.abs(first - second)


@lru_cache(maxsize=64)
def _reduced(path: str, content: str) -> Image.Image:
    """A thumbnail of the image. `content` is its digest, which keeps a changed file out of the cache."""
    image = load_image(path)
    image.thumbnail((_COMPARED_SIDE, _COMPARED_SIDE))
    return image


def _summaries(paths: Sequence[str]) -> list[_ImageSummary]:
    """Summarise each image, with a cache in memory and on disk that goes by the file's content."""
    digests = {path: file_digest(path) for path in dict.fromkeys(paths)}
    if unknown := {key: path for path, key in digests.items() if key not in _summaries_by_digest}:
        _summaries_by_digest.update(_stored_summaries(unknown))
    return [_summaries_by_digest[digests[path]] for path in paths]


def _stored_summaries(paths: dict[str, str]) -> dict[str, _ImageSummary]:
    store, known = cache_dir("pictures") / "marks.json", {}
    with suppress(OSError, ValueError, TypeError, AttributeError, UserError):  # a damaged store is made again
        known = {key: _ImageSummary(int(signature), flag) for key, (signature, flag) in read_json(store).items()}
    if new := [key for key in paths if key not in known]:
        for key in tqdm(new, desc="Hashing images", delay=2, leave=False):
            known[key] = _summarise(load_image(paths[key]))
        write_json(store, known)
    return {key: known[key] for key in paths}


def _summarise(image: Image.Image) -> _ImageSummary:
    from imagehash import phash

    value, detail = int(str(phash(image)), 16), bytes(64)
    if value.bit_count() >= _MIN_SET_BITS:
        detail = _detail(image)
    else:  # Half the bits are set, unless the image is too plain to decide them. All such images would be alike.
        colours = np.asarray(image.resize((4, 4), Image.Resampling.BOX))
        shades = (colours if (colours == colours[0, 0]).all() else colours // 16).tobytes().hex()
        value = int.from_bytes(hashlib.sha256(shades.encode()).digest()[:8])
    grey = np.asarray(image.resize((128, 128), Image.Resampling.NEAREST).convert("L"), dtype=np.int16)
    signature = bytes.fromhex(pixel_digest(image))[:8] + detail + value.to_bytes(8)
    return _ImageSummary(int.from_bytes(signature), bool(np.median(np.abs(grey - np.median(grey))) <= _NOISE // 2))


def _detail(image: Image.Image) -> bytes:
    """512 signs of random sums of the image's edges. The more alike two images are, the more signs they share."""
    small = np.asarray(image.resize((_DETAIL_SIDE, _DETAIL_SIDE), Image.Resampling.LANCZOS), dtype=np.float32)
    return np.packbits(_random_signs() @ (small - gaussian_filter(small, (2, 2, 0))).ravel() > 0).tobytes()


@cache
def _random_signs() -> np.ndarray:
    """A random projection, made from a hash, since signatures are stored and NumPy's generators may change."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"detail").digest(64 * 3 * _DETAIL_SIDE**2), np.uint8))
    return bits.reshape(512, -1).astype(np.float32) * 2 - 1
