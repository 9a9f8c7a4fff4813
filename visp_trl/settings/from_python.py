"""Give a folder to a `Dataset` that was passed from Python, so that a run's settings can name it like any table."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from visp_trl.errors import UserError, first_line
from visp_trl.storage import cache_dir, digest, file_digest, writing

IMAGE_ROOT = "image_root.txt"
"""The file that names the folder from which such a data set's relative paths start."""

_DATASETS = {"Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict"}


def as_source(data: Any) -> Any:
    """Save a `Dataset` or a `DatasetDict` in the cache, and return its folder. Anything else is returned as it is."""
    if _DATASETS.isdisjoint(kind.__name__ for kind in type(data).__mro__):  # importing the library takes seconds
        return data
    splits = list(data.values()) if isinstance(data, dict) else [data]
    if not all(hasattr(split, "save_to_disk") and split.format["type"] != "custom" for split in splits):
        raise UserError(
            "A run needs all of its rows at the start, and this data set makes them as it is read. Load it without "
            "`streaming`, and use `map` in place of `with_transform`."
        )
    with TemporaryDirectory(dir=cache_dir("datasets")) as scratch:
        saved = Path(scratch, "saved")
        try:
            with writing(saved):
                data.with_format(None).save_to_disk(saved)
        except (FileNotFoundError, ValueError, TypeError) as error:
            raise UserError(f"The data set cannot be read: {first_line(error)}") from None
        (saved / IMAGE_ROOT).write_text(str(Path.cwd()), encoding="utf-8")
        # By content: the library's own fingerprint misses a change in what a mapped function reads.
        files = [file for file in sorted(saved.rglob("*")) if file.is_file() and file.name != "state.json"]
        folder = cache_dir("datasets") / digest([(file.relative_to(saved), file_digest(file)) for file in files])
        try:
            saved.rename(folder)
        except OSError:
            if not folder.is_dir():  # else an earlier call, or another process of this launch, has saved it
                raise
    return str(folder)
