"""A run's folder: what it holds, and whether a command may go on in it."""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from visp_trl.data.tables.sources import table_files
from visp_trl.errors import UserError
from visp_trl.jobs.damage import files_of, is_damaged, model_damage
from visp_trl.jobs.folder import UNFINISHED
from visp_trl.jobs.outputs import check_outputs
from visp_trl.pipeline.run_record import (
    PATHS,
    RECORD,
    facts_of,
    job_folder,
    read_record,
    recorded_settings,
    refuse_changes,
    unused_so_far,
    with_recipe_noted,
    write_record,
)
from visp_trl.reports.scored_rows import LEFT_OUT, PREDICTIONS
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.loading import load_settings, to_yaml
from visp_trl.settings.reward_options import LLM_JUDGE
from visp_trl.settings.schema import Settings
from visp_trl.storage import DamagedFile, read_json, remove, write_text
from visp_trl.trainers.callbacks import mend_log
from visp_trl.trainers.checkpoints import STOPPED_IN_REWARD, last_checkpoint

logger = logging.getLogger(__name__)

RESULT = "result.json"
COMMENTS = ".comments.json"
STAGE_FOLDERS = ("reward", "sft", "ppo")
_FOLDERS = (*STAGE_FOLDERS, "model")
_LOGS = ("metrics.jsonl", "samples.jsonl")
_FILES = (*_LOGS, PREDICTIONS, LEFT_OUT, "report.json", "report.html")
_TABLES = ("data", "reward_data", "extra_text")


def is_finished(stage_folder: Path) -> bool:
    """Whether a stage has written its result, which ends it."""
    return (stage_folder / RESULT).exists()


def has_work(stage_folder: Path) -> bool:
    """Whether a stage is finished, or has a checkpoint to resume from."""
    return is_finished(stage_folder) or last_checkpoint(stage_folder) is not None


def starts_again(folder: Path, overwrite: bool) -> bool:
    """Whether a run starts from nothing. A model is work too, even if the stages' folders were removed."""
    return overwrite or not ((folder / "model").exists() or any(has_work(folder / name) for name in STAGE_FOLDERS))


def settings_so_far(settings: Settings) -> dict[str, Any]:
    """Return the flat settings of the run that this command resumes. Empty if it starts a new one."""
    folder = Path(str(settings.output_dir))
    return {} if starts_again(folder, settings.overwrite_output_dir) else recorded_settings(folder)


def goes_on_from_format_1(settings: Settings) -> bool:
    """Whether this command resumes a run that 0.1.0 or 0.2.0 began."""
    return bool(settings_so_far(settings)) and read_record(Path(str(settings.output_dir))).get("format_version") == 1


def ppo_has_begun(folder: Path) -> bool:
    """Whether the RL stage has saved anything, after which its settings may not change."""
    return has_work(folder / "ppo") or (folder / "model").exists()


def may_mend_rewards(folder: Path) -> bool:
    """Whether a reward's code may change: if the RL stage has not used it, or if it is what stopped that stage."""
    last = None if is_finished(folder / "ppo") else last_checkpoint(folder / "ppo")
    return (last / STOPPED_IN_REWARD).exists() if last else not ppo_has_begun(folder)


def named_inputs(values: Mapping[str, Any]) -> list[str | Path]:
    """List every file and model that flat settings name."""
    found: list[str | Path] = []
    for name, value in values.items():
        if not value or value is True:
            continue
        if name in _TABLES:
            found += table_files(value)
        elif name in ("reward", "ranker", "aux_loss"):
            found += [spec.plugin or spec.location for spec in map(parse_spec, value) if not spec.trains]
        elif name.endswith("_extractor"):
            found.append(value.partition(":")[2])
        elif name == "judge":
            found.append(value.removeprefix(f"{LLM_JUDGE}:"))
        elif name == "detector" or re.search("(?<!best_)model$|_encoder$|_tokenizer$", name):
            found.append(value)
    return found


def protect_inputs(folder: Path, overwrite: bool, inputs: Iterable[str | Path]) -> None:
    """Refuse a run that would replace one of its inputs. A finished stage that the run keeps may be one."""
    again = starts_again(folder, overwrite)
    written = [name for name in _FOLDERS if again or not (name == "model" or is_finished(folder / name))]
    files = [folder / name for name in (*_FILES, RECORD, "config.yaml")]
    check_outputs(files, [folder / name for name in written], inputs=inputs)


def check_claim(settings: Settings, data: Mapping[str, str | None], processes: int, precision_was_auto: bool) -> None:
    """Refuse a folder that holds other files, or a run with other settings or data."""
    folder = Path(str(settings.output_dir))
    if not (folder / RECORD).exists():
        job_folder(folder).refuse_other_files([*_FOLDERS, *_FILES, "config.yaml"])
    elif not starts_again(folder, settings.overwrite_output_dir):
        free = ["mixed_precision"] if precision_was_auto else []
        if not ppo_has_begun(folder):
            free += unused_so_far(settings, has_trained_reward=has_work(folder / "reward"))
        may_mend = settings.ppo.skipped or may_mend_rewards(folder)  # without PPO, a reward only ranks
        refuse_changes(folder, as_kept(settings), facts_of(settings, data, processes), free, may_mend)


def claim(
    settings: Settings, identity: str, data: Mapping[str, str | None], processes: int, precision_was_auto: bool
) -> None:
    """Record the run in its locked folder, unless that holds other work. Mends a stopped run, or clears a replaced one.

    Args:
        settings: The run's settings.
        identity: The run's id, by which an upload knows its repository.
        data: The fingerprint of each data flag's rows.
        processes: The number of processes, which counts towards the size of a step.
        precision_was_auto: If so, the run may resume in another precision.
    """
    check_claim(settings, data, processes, precision_was_auto)
    folder, facts = Path(str(settings.output_dir)), facts_of(settings, data, processes)
    earlier: dict[str, Any] = {}
    if not starts_again(folder, settings.overwrite_output_dir):
        earlier = read_record(folder)
        _mend(folder)
    elif (folder / RECORD).exists():
        for name in (*_FOLDERS, *_FILES, COMMENTS, UNFINISHED):
            remove(folder / name)
    write_record(folder, identity, as_kept(settings), facts, earlier)
    write_config(settings)
    for scratch in folder.glob(".*.part"):
        remove(scratch)


def as_kept(settings: Settings) -> Settings:
    """Return the settings as a run stores them: with absolute paths, and without the flags that destroy."""
    paths = {
        name: str(Path(path).absolute()) for name in PATHS if (path := getattr(settings, name)) and Path(path).exists()
    }
    return settings.model_copy(update=paths | {"overwrite_output_dir": False, "hub_replace": False})


def write_config(settings: Settings) -> None:
    """Write `config.yaml`, unless it says the same already, as it is often the command's own `--config`."""
    path = Path(str(settings.output_dir), "config.yaml")
    settings = with_recipe_noted(as_kept(settings), path.parent)
    with suppress(UserError):
        if load_settings(path) == settings:
            return
    write_text(path, to_yaml(settings))


def _mend(folder: Path) -> None:
    """A damaged stage counts as unfinished, and so is written again from its last checkpoint."""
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
