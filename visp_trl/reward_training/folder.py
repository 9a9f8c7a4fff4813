"""The folder of `visp train-reward`: whose work it holds, and how the result gets there."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError
from visp_trl.jobs.damage import model_damage
from visp_trl.scoring.reward_models import RECORD, REPORT
from visp_trl.storage import STAMP, check_format, read_json, remove, write_json
from visp_trl.trainers.checkpoints import checkpoints_in, discard, flush, last_checkpoint

_SCRATCH = ".result"


def job_in(folder: Path, overwrite: bool) -> dict[str, Any] | None:
    """The record of the job that this command goes on with, if any. A folder that holds other files is refused."""
    if not (folder / RECORD).exists():
        if taken := sorted(path.name for path in folder.glob("[!.]*")):
            raise UserError(f"{folder} holds {taken[0]}, and is not a reward's folder. Choose another --output_dir.")
        return None
    record = read_json(folder / RECORD)
    if not (isinstance(record, dict) and record.keys() >= {"format_version", "job", "files"}):
        raise UserError(f"{folder / RECORD} is not of `visp train-reward`. Choose another --output_dir.")
    check_format(record["format_version"], folder)
    return record if not overwrite and ((folder / REPORT).exists() or last_checkpoint(folder)) else None


def begin(folder: Path, job: Mapping[str, Any]) -> None:
    """Delete the last job's files from the locked folder, and record this one. Every check comes before it."""
    for checkpoint in checkpoints_in(folder):
        discard(checkpoint)
    files = read_json(folder / RECORD)["files"] if (folder / RECORD).exists() else []
    for path in list(folder.iterdir()):
        if path.name in files:
            remove(path)
    write_json(folder / RECORD, {**STAMP, "job": job, "files": []})


def is_finished(folder: Path, record: Mapping[str, Any], job: Mapping[str, Any]) -> bool:
    """It refuses a `job` that is not the recorded one."""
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
