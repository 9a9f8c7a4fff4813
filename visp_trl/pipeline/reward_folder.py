"""The folder of `visp train-reward`: whose work it holds, and how the result gets there."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from visp_trl.damage import model_damage
from visp_trl.errors import UserError
from visp_trl.scoring.learnt import RECORD, REPORT
from visp_trl.storage import STAMP, check_format, read_json, remove, write_json
from visp_trl.trainers.checkpoints import checkpoints_in, discard, flush, last_checkpoint

_SCRATCH = ".result"


def claim(folder: Path, job: Mapping[str, Any], overwrite: bool) -> bool:
    """Record the job in its locked folder, unless that holds other work. Returns whether it is finished already."""
    if not (folder / RECORD).exists():
        if taken := sorted(path.name for path in folder.glob("[!.]*")):
            raise UserError(f"{folder} holds {taken[0]}, and is not a reward's folder. Choose another --output_dir.")
    else:
        record = read_json(folder / RECORD)
        if not (isinstance(record, dict) and record.keys() >= {"format_version", "job", "files"}):
            raise UserError(f"{folder / RECORD} is not of `visp train-reward`. Choose another --output_dir.")
        check_format(record["format_version"], folder)
        if not overwrite and ((folder / REPORT).exists() or last_checkpoint(folder)):
            return _goes_on(folder, record, job)
        for checkpoint in checkpoints_in(folder):
            discard(checkpoint)
        for path in list(folder.iterdir()):
            if path.name in record["files"]:
                remove(path)
    write_json(folder / RECORD, {**STAMP, "job": job, "files": []})
    return False


def _goes_on(folder: Path, record: Mapping[str, Any], job: Mapping[str, Any]) -> bool:
    advice = "Choose another --output_dir, or pass --overwrite_output_dir to start again."
    if changed := [f"--{name}" for name in job if job[name] != record["job"].get(name)]:
        raise UserError(f"{folder} holds a reward that was trained with another {', '.join(changed)}. {advice}")
    if (folder / REPORT).exists() and (problem := model_damage(folder, *record["files"])):
        raise UserError(f"{problem}. {advice}")
    return (folder / REPORT).exists()


def finish(folder: Path, write: Callable[[Path], None]) -> None:
    """`write` makes the files. The config, by which it loads, and the report, which ends the job, come last."""
    scratch = folder / _SCRATCH
    remove(scratch)
    scratch.mkdir()
    write(scratch)
    flush(scratch)
    names = sorted((path.name for path in scratch.iterdir()), key=lambda name: (name == REPORT, name == "config.json"))
    write_json(folder / RECORD, read_json(folder / RECORD) | {"files": names})
    for name in names:
        remove(folder / name)
        (scratch / name).replace(folder / name)
    for path in (scratch, *checkpoints_in(folder)):
        remove(path)
