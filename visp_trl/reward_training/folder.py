"""The folder of `visp train-reward`: whose work it holds, and how the result gets there."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError
from visp_trl.jobs.damage import model_damage
from visp_trl.jobs.folder import JobFolder, differences
from visp_trl.scoring.builtin.vlm_reward import RECORD, REPORT
from visp_trl.storage import remove
from visp_trl.trainers.checkpoints import checkpoints_in, discard, flush, last_checkpoint


def job_folder(path: Path) -> JobFolder:
    """Return a reward model's folder as a job's."""
    advice = "Choose another --output_dir, or pass --overwrite_output_dir to start again."
    return JobFolder(path, "reward", RECORD, end_mark=REPORT, advice=advice)


def job_in(folder: JobFolder, overwrite: bool) -> dict[str, Any] | None:
    """Return the record of the job that this command resumes, if any. A folder that holds other files is refused."""
    record = folder.existing_record("job", "files")
    return record if record and not overwrite and (folder.is_finished() or last_checkpoint(folder.path)) else None


def begin(folder: JobFolder, job: Mapping[str, Any]) -> None:
    """Delete the last job's files from the locked folder, and record this one. Every check comes before it."""
    for checkpoint in checkpoints_in(folder.path):
        discard(checkpoint)
    files = folder.read_record().get("files", [])
    for path in list(folder.path.iterdir()):
        if path.name in files:
            remove(path)
    folder.write_record(job=job, files=[])


def is_finished(folder: JobFolder, record: Mapping[str, Any], job: Mapping[str, Any]) -> bool:
    """Whether the recorded job is finished. Refuses another `job` than that one, and a damaged result."""
    if changed := differences({name: record["job"].get(name) for name in job}, job):
        flags = ", ".join(f"--{name}" for name in changed)
        raise UserError(f"{folder.path} holds a reward that was trained with another {flags}. {folder.advice}")
    if folder.is_finished() and (problem := model_damage(folder.path, *record["files"])):
        raise UserError(f"{problem}. {folder.advice}")
    return folder.is_finished()


def finish(folder: JobFolder, write: Callable[[Path], None]) -> None:
    """End the job with the files that `write` makes, and drop its checkpoints."""
    with folder.finishing() as scratch:
        write(scratch)
        flush(scratch)
        folder.update_record(files=folder.in_finishing_order(scratch))
    for checkpoint in checkpoints_in(folder.path):
        remove(checkpoint)
