"""A run's folder: what it holds, how far its stages have come, and how it is made ready for a command."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from visp_trl.context.specs import ExtractorSpec
from visp_trl.data.tables.sources import table_files
from visp_trl.errors import UserError
from visp_trl.jobs.damage import files_of, is_damaged, model_damage
from visp_trl.jobs.folder import UNFINISHED, JobFolder
from visp_trl.jobs.outputs import check_outputs
from visp_trl.reports.scored_rows import LEFT_OUT, PREDICTIONS
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.loading import flatten
from visp_trl.settings.reward_options import LLM_JUDGE
from visp_trl.settings.schema import RunSettings, Settings
from visp_trl.storage import DamagedFile, atomic, read_json, remove
from visp_trl.trainers.callbacks import mend_log
from visp_trl.trainers.checkpoints import STOPPED_IN_REWARD, last_checkpoint

logger = logging.getLogger(__name__)

RESULT = "result.json"
COMPLETIONS = ".comments.json"
OUTDATED = ".outdated"
"""Marks a run that trains on. Its model and report stay as they were, until the new ones take their places."""
STAGE_FOLDERS = ("reward", "sft", "ppo")
_FOLDERS = (*STAGE_FOLDERS, "model")
_LOGS = ("metrics.jsonl", "samples.jsonl")
_FILES = (*_LOGS, PREDICTIONS, LEFT_OUT, "report.json", "report.html")
_TABLES = ("data", "reward_data", "extra_text")
RECORD = "run.json"


def job_folder(folder: Path) -> JobFolder:
    """Return a run's folder as a job's."""
    return JobFolder(
        folder,
        "run",
        RECORD,
        advice="Choose another --output_dir (--sft_model and --reward can reuse this run's stages), or pass "
        "--overwrite_output_dir to delete that run.",
        busy=f"Another run is working in {folder}. Wait for it, or choose another --output_dir.",
    )


def is_finished(stage_folder: Path) -> bool:
    """Whether a stage has written its result, which ends it."""
    return (stage_folder / RESULT).exists()


def has_work(stage_folder: Path) -> bool:
    """Whether a stage is finished, or has a checkpoint to resume from."""
    return is_finished(stage_folder) or last_checkpoint(stage_folder) is not None


def starts_again(settings: RunSettings) -> bool:
    """Whether a run starts from nothing. A model is work too, even if the stages' folders were removed."""
    is_begun = (settings.folder / "model").exists() or any(has_work(settings.folder / name) for name in STAGE_FOLDERS)
    return settings.overwrite_output_dir or not is_begun


def has_current_model(folder: Path) -> bool:
    """Whether the run has exported its model, and has not been given more steps since."""
    return (folder / "model").exists() and not (folder / OUTDATED).exists()


def planned_steps(stage_folder: Path) -> int | None:
    """The steps that a finished stage was given, whether or not it stopped early. None if it is not finished."""
    if not is_finished(stage_folder) or _damage_to_result(stage_folder / RESULT):
        return None
    result = read_json(stage_folder / RESULT)
    return result.get("planned_steps", result["steps"])


def rl_has_begun(folder: Path) -> bool:
    """Whether the RL stage has saved anything, after which its settings may not change."""
    return has_work(folder / "ppo") or has_current_model(folder)


def is_dispensable(stage_folder: Path) -> bool:
    """Whether a stage that has no work needs none: its folder may be removed once the run has a model."""
    run = stage_folder.parent
    return (run / "model").exists() and rl_has_begun(run) and not has_work(stage_folder)


def may_mend_rewards(folder: Path) -> bool:
    """Whether a reward's code may change: if the RL stage has not used it, or if it is what stopped that stage."""
    last = None if is_finished(folder / "ppo") else last_checkpoint(folder / "ppo")
    return (last / STOPPED_IN_REWARD).exists() if last else not rl_has_begun(folder)


def run_of(model: str) -> Path | None:
    """Find the run that holds a model, a stage or a checkpoint."""
    folder = Path(model).resolve()
    runs = (folder, *folder.parents[: 2 if folder.name.startswith("checkpoint-") else 1]) if folder.is_dir() else ()
    return next((run for run in runs if (run / RECORD).exists()), None)


def named_inputs(values: Mapping[str, Any]) -> list[str | Path]:
    """List every file and model that flat settings name."""
    found: list[str | Path] = []
    for name, value in values.items():
        if name in ("reward", "ranker", "aux_loss"):
            found += [spec.plugin or spec.location for spec in map(parse_spec, value or ()) if not spec.trains]
        elif not (value and isinstance(value, str)):
            continue
        elif name in _TABLES:
            found += table_files(value)
        elif name.endswith("_extractor"):
            found.append(ExtractorSpec.parse(value).weights)
        elif name == "judge":
            found.append(value.removeprefix(f"{LLM_JUDGE}:"))
        elif name == "detector" or re.search("(?<!best_)model$|_encoder$|_tokenizer$", name):
            found.append(value)
    return found


def protect_inputs(settings: Settings, images: Iterable[str]) -> None:
    """Refuse a run that would replace one of its inputs. A finished stage that the run keeps may be one."""
    folder, again = settings.folder, starts_again(settings)
    written = [folder / name for name in _FOLDERS if again or not (name == "model" or is_finished(folder / name))]
    files = [folder / name for name in (*_FILES, RECORD, "config.yaml")]
    check_outputs(files, written, inputs=[*named_inputs(flatten(settings)), *images])


def refuse_foreign(folder: Path) -> None:
    """Refuse a folder that is no run's, if it has files that a run would replace."""
    if not (folder / RECORD).exists():
        job_folder(folder).refuse_other_files([*_FOLDERS, *_FILES, "config.yaml"])


@contextmanager
def restored_if_refused(folder: Path) -> Iterator[None]:
    """Leave a finished run as it was, if training on is refused before a step is saved.

    A recipe's changed code is only known once the run is open, and by then its RL stage no longer counts as finished.
    """
    files = [folder / name for name in (RECORD, "config.yaml", *_LOGS, f"ppo/{RESULT}", OUTDATED)]
    before = {path: path.read_bytes() for path in files if path.exists()}
    last = last_checkpoint(folder / "ppo")
    try:
        yield
    except UserError:
        for path in files if last and last == last_checkpoint(folder / "ppo") else ():
            if path in before:
                with atomic(path) as scratch:
                    scratch.write_bytes(before[path])
            else:
                remove(path)
        raise


def tidy(settings: Settings) -> None:
    """Mend a stopped run, or delete one that is replaced. The scratch of unfinished writes goes too."""
    folder = settings.folder
    if not starts_again(settings):
        _mend(folder)
    elif (folder / RECORD).exists():
        for name in (*_FOLDERS, *_FILES, COMPLETIONS, OUTDATED, UNFINISHED):
            remove(folder / name)
    for scratch in folder.glob(".*.part"):
        remove(scratch)


def _mend(folder: Path) -> None:
    """Mend the logs, and mark a damaged stage as unfinished, so that its last checkpoint writes it again."""
    for name in _LOGS:
        if (folder / name).exists():
            mend_log(folder / name)
    for stage in (folder / name for name in STAGE_FOLDERS if is_finished(folder / name)):
        if problem := _damage_to_result(stage / RESULT) or model_damage(stage):
            logger.warning("%s, so that stage no longer counts as finished.", problem)
            (stage / RESULT).unlink()
            for path in filter(is_damaged, list(files_of(stage))):
                path.unlink()


def _damage_to_result(path: Path) -> str | None:
    with suppress(DamagedFile):
        if isinstance(result := read_json(path), dict) and {"steps", "validation"} <= result.keys():
            return None
    return f"{path} is damaged"
