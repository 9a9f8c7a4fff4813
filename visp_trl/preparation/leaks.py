"""Find the posts that share a text or a picture."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from tqdm.auto import tqdm

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.data.text import text_key, words
from visp_trl.storage import cache_dir, file_digest, read_json, write_json

MAX_HASH_DISTANCE = 4
_MIN_WORDS_TO_LEAK = 3


def picture_groups(paths: Sequence[str]) -> list[int]:
    """A number for each image, shared by those whose 64-bit perceptual hashes are linked by few differing bits."""
    hashes = _perceptual_hashes(paths)
    linked = DisjointSet(hashes)
    # Two hashes within d bits agree on one of d + 1 bands, so only those that share a band are compared.
    width = -(-64 // (MAX_HASH_DISTANCE + 1))
    buckets = defaultdict(list)
    for value in dict.fromkeys(hashes):
        for shift in range(0, 64, width):
            buckets[shift, value >> shift & (1 << width) - 1].append(value)
    for bucket in buckets.values():
        values = np.array(bucket, dtype=np.uint64)
        for index, value in enumerate(bucket[1:], 1):
            for near in values[:index][np.bitwise_count(values[:index] ^ values[index]) <= MAX_HASH_DISTANCE].tolist():
                linked.merge(value, near)
    return [linked[value] for value in hashes]


def _perceptual_hashes(paths: Sequence[str]) -> list[int]:
    from imagehash import phash

    store = cache_dir("context") / "phash.json"
    known = read_json(store) if store.exists() else {}
    if new := {file_digest(path): path for path in paths if file_digest(path) not in known}:
        for key, path in tqdm(new.items(), desc="Hashing images", delay=2, leave=False):
            known[key] = str(phash(load_image(path)))
        write_json(store, known)
    return [int(known[file_digest(path)], 16) for path in paths]


def linked_groups(*keys: Iterable[Hashable]) -> list[int]:
    """A number for each row, shared by rows that are joined, directly or not, by an equal value in any of `keys`."""
    columns = [list(column) for column in keys]
    linked = DisjointSet(range(len(columns[0])))
    for column in columns:
        first: dict[Hashable, int] = {}
        for index, key in enumerate(column):
            linked.merge(first.setdefault(key, index), index)
    return [linked[index] for index in range(len(columns[0]))]


def overlap(rows: Sequence[Row], pictures: Sequence[int]) -> dict[str, dict[str, int]]:
    """For each held-out split, how many of its posts have a training post's text, or its picture."""
    keyed = [(row["split"], text_key(row["text"]), picture) for row, picture in zip(rows, pictures, strict=True)]
    texts = {text for split, text, _ in keyed if split == "train"}
    seen = {picture for split, _, picture in keyed if split == "train"}
    return {
        name: {
            "posts": sum(split == name for split, _, _ in keyed),
            "text_in_train": sum(split == name and text in texts for split, text, _ in keyed),
            "image_in_train": sum(split == name and picture in seen for split, _, picture in keyed),
        }
        for name in ("validation", "test")
    }


def comment_is_in_ocr(row: Row) -> bool:
    """Spaces are ignored, since OCR often loses them."""
    is_long = len(words(row["text"])) >= _MIN_WORDS_TO_LEAK
    return is_long and text_key(row["text"]) in "".join(words(row.get("ocr") or ""))
