"""Turn a data set's image column into files, so that an image is always a path and none is held in memory."""

import hashlib
from collections.abc import Iterator
from typing import Any

from visp_trl.storage import atomic, cache_dir


def store_image_cells(dataset: Any) -> Iterator[dict[str, Any]]:
    for batch in dataset.with_format("arrow").iter(batch_size=64):
        for row in batch.to_pylist():
            yield {name: _stored(cell) for name, cell in row.items()}


def _stored(cell: Any) -> Any:
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        cell = cell["bytes"] or cell["path"]
    if not isinstance(cell, bytes):
        return cell
    path = cache_dir("images") / hashlib.sha256(cell).hexdigest()[:32]
    if not path.exists():
        with atomic(path) as scratch:
            scratch.write_bytes(cell)
    return str(path)
