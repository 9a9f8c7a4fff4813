"""The folder that `visp prepare` writes."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from visp_trl.data.examples import COLUMNS
from visp_trl.data.rows import Row, images_of, with_images
from visp_trl.data.tables.sources import PREPARED_TABLE
from visp_trl.errors import UserError
from visp_trl.jobs.folder import JobFolder
from visp_trl.jobs.outputs import check_outputs
from visp_trl.storage import DamagedFile, atomic, cache_dir, json_lines, write_json, write_text

_REPORT, _DROPPED = "prepare.json", "dropped.jsonl"


def check_folder(folder: Path, inputs: Iterable[str | Path], overwrite: bool, made_from: str | None = None) -> None:
    """Refuse a folder in which the preparation would replace an input, or other data without `overwrite`.

    `made_from` is the digest of this preparation, once it is known: the same one may be made again.
    """
    job, names = _job_folder(folder), (PREPARED_TABLE, _DROPPED, _REPORT)
    check_outputs([folder / name for name in names], inputs=inputs)
    if overwrite or not (taken := job.existing_files(names)):
        return
    report = {}
    with suppress(DamagedFile):
        report = job.read_record("funnel")
    if not report or (made_from and report.get("made_from", made_from) != made_from):
        raise _other_data(taken[0])


def write_prepared(
    folder: Path, rows: Sequence[Row], report: dict[str, Any], dropped: Sequence[Row], overwrite: bool
) -> None:
    """Write the table, with image paths relative to it, the report and the list of dropped rows."""
    table = []
    for row in rows:
        standard = {name: row[name] for name in COLUMNS if name in row}
        table.append(with_images(standard | row, [_relative(Path(image), folder) for image in images_of(row)]))
    path, text = folder / PREPARED_TABLE, json_lines(table)
    with _job_folder(folder).locked():
        if path.exists() and not overwrite and path.read_bytes() != text.encode():  # it may have been edited since
            raise _other_data(path)
        write_json(folder / _REPORT, report)  # first, so that a killed command knows the other files as its own
        write_text(folder / _DROPPED, json_lines(dropped))
        write_text(path, text)


def _relative(image: Path, folder: Path) -> str:
    if image.parent == cache_dir("images"):  # it was in the table or on the web, and a cache may be emptied
        with atomic(folder / "images" / image.name) as scratch:
            shutil.copy(image, scratch)
        image = folder / "images" / image.name
    return Path(os.path.relpath(image.resolve(), folder.resolve())).as_posix()


def _job_folder(folder: Path) -> JobFolder:
    return JobFolder(folder, "preparation", _REPORT, end_mark=PREPARED_TABLE)


def _other_data(path: Path) -> UserError:
    return UserError(f"{path} holds other data. Choose another --output_dir, or pass --overwrite.")
