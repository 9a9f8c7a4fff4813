"""Fingerprints of a job's data, which depend on its content and not on where its files are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from visp_trl.storage import digest, file_digest

_Rows = Iterable[dict[str, Any]]
_ImageHash = Callable[[str], str]


def fingerprint_splits(splits: Mapping[str, _Rows] | None, hash_image: _ImageHash = file_digest) -> str | None:
    """Hash the rows of every split, and their images. There is no hash of no data."""
    return None if splits is None else digest([with_image_hashes(rows, hash_image) for rows in splits.values()])


def with_image_hashes(rows: _Rows, hash_image: _ImageHash = file_digest) -> list[dict[str, Any]]:
    """Return the rows with a hash of each image in place of its path."""
    return [
        row | {"image": row.get("image") and hash_image(row["image"])} | ({"images": hashes} if hashes else {})
        for row in rows
        for hashes in [list(map(hash_image, _several_images(row)))]
    ]


def images_of(splits: Mapping[str, _Rows] | None) -> list[str]:
    """List the paths of the images in every split."""
    rows = (row for split in (splits or {}).values() for row in split)
    return [path for row in rows for path in (row.get("image"), *_several_images(row)) if path]


def _several_images(row: dict[str, Any]) -> list[str]:
    return [] if row.get("image") else row.get("images") or []
