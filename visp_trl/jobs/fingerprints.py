"""Fingerprints of a job's data, which depend on its content and not on where its files are."""

from collections.abc import Iterable, Mapping
from typing import Any

from visp_trl.storage import digest, file_digest

_Rows = Iterable[dict[str, Any]]


def fingerprint_splits(splits: Mapping[str, _Rows] | None) -> str | None:
    """Hash the rows of every split, and their images. There is no hash of no data."""
    return None if splits is None else digest([with_image_hashes(rows) for rows in splits.values()])


def with_image_hashes(rows: _Rows) -> list[dict[str, Any]]:
    """Return the rows with a hash of each image in place of its path."""
    return [row | {"image": row.get("image") and file_digest(row["image"])} for row in rows]


def images_of(splits: Mapping[str, _Rows] | None) -> list[str]:
    """List the paths of the images in every split."""
    return [row["image"] for rows in (splits or {}).values() for row in rows]
