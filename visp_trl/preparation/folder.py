"""The folder that `visp prepare` writes."""

import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from visp_trl.data.examples import COLUMNS
from visp_trl.data.rows import Row
from visp_trl.data.tables.reading import PREPARED_TABLE
from visp_trl.errors import UserError
from visp_trl.jobs.outputs import check_outputs
from visp_trl.storage import DamagedFile, atomic, cache_dir, json_lines, read_json, write_json, write_text

_REPORT, _DROPPED = "prepare.json", "dropped.jsonl"


def check_folder(folder: Path, inputs: Iterable[str | Path], overwrite: bool, made_from: str | None = None) -> None:
    """No input is ever replaced, and other data only if asked. The same preparation may be made again."""
    outputs = [folder / name for name in (PREPARED_TABLE, _DROPPED, _REPORT)]
    check_outputs(outputs, inputs=inputs)
    if overwrite or not (taken := [path for path in outputs if path.exists()]):
        return
    report = None
    with suppress(DamagedFile):
        report = read_json(folder / _REPORT) if (folder / _REPORT).exists() else None
    is_ours = isinstance(report, dict) and "funnel" in report
    if not is_ours or (made_from and report and report.get("made_from", made_from) != made_from):
        raise _other_data(taken[0])


def write_prepared(
    folder: Path, rows: Sequence[Row], report: dict[str, Any], dropped: Sequence[Row], overwrite: bool
) -> None:
    table = []
    for row in rows:
        image = Path(row["image"])
        if image.parent == cache_dir("images"):  # it came from an image column, and a cache may be emptied
            with atomic(folder / "images" / image.name) as scratch:
                shutil.copy(image, scratch)
            image = folder / "images" / image.name
        known = {name: row[name] for name in COLUMNS if name in row}
        table.append(known | row | {"image": Path(os.path.relpath(image.resolve(), folder.resolve())).as_posix()})
    path, text = folder / PREPARED_TABLE, json_lines(table)
    if path.exists() and not overwrite and path.read_bytes() != text.encode():  # it may have been edited since
        raise _other_data(path)
    write_json(folder / _REPORT, report)  # first, so that a killed command knows the other files as its own
    write_text(folder / _DROPPED, json_lines(dropped))
    write_text(path, text)


def _other_data(path: Path) -> UserError:
    return UserError(f"{path} holds other data. Choose another --output_dir, or pass --overwrite.")
