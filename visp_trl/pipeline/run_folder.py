"""A run's folder and its `run.json`: what they hold, and whether a command may start or resume there."""

import logging
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from visp_trl.data.tables.sources import table_files
from visp_trl.errors import UserError
from visp_trl.jobs.code_digests import source_digest, used_by
from visp_trl.jobs.damage import files_of, is_damaged, model_damage
from visp_trl.jobs.folder import UNFINISHED, JobFolder, differences
from visp_trl.jobs.outputs import check_outputs
from visp_trl.jobs.versions import with_current_versions
from visp_trl.policies.loading import LIMITS
from visp_trl.reports.scored_rows import LEFT_OUT, PREDICTIONS
from visp_trl.scoring.fingerprints import files_of_spec, fingerprint
from visp_trl.scoring.specs import Spec, option_names, parse_spec, parse_specs
from visp_trl.settings.ablations import CHANGE_INFERENCE, CHANGE_RL_STAGE
from visp_trl.settings.loading import flat_fields, flatten, load_settings, to_yaml
from visp_trl.settings.reward_options import LLM_JUDGE, deciding, is_private
from visp_trl.settings.schema import STAGES, HubSettings, ReportSettings, RunSettings, Settings
from visp_trl.storage import STAMP, DamagedFile, digest, file_digest, read_json, remove, write_json, write_text
from visp_trl.trainers.callbacks import mend_log
from visp_trl.trainers.checkpoints import STOPPED_IN_REWARD, last_checkpoint

logger = logging.getLogger(__name__)

RESULT = "result.json"
COMPLETIONS = ".comments.json"
STAGE_FOLDERS = ("reward", "sft", "ppo")
_FOLDERS = (*STAGE_FOLDERS, "model")
_LOGS = ("metrics.jsonl", "samples.jsonl")
_FILES = (*_LOGS, PREDICTIONS, LEFT_OUT, "report.json", "report.html")
_TABLES = ("data", "reward_data", "extra_text")
RECORD = "run.json"
_PATHS = ("output_dir", "data", "reward_data", "reward_images", "extra_text")
_CODE, _MODEL = _MENDABLE = "the code of ", "the model in "
_REWARDS, _LOSSES = "the recipe's rewards", "the recipe's losses"
# Fingerprints stand for these: data is compared by content, and batch sizes by the size of a whole step.
_FINGERPRINTED = {
    *_PATHS[1:],
    "dip_borrow_missing_images",
    *(f"{stage}_{name}" for stage in STAGES for name in ("per_device_train_batch_size", "gradient_accumulation_steps")),
}
# These do not change what is learnt.
_FREE = {
    *HubSettings.model_fields,
    *ReportSettings.model_fields.keys() - {"reward_options"},
    *("output_dir", "overwrite_output_dir", "use_cpu", "threads", "gradient_checkpointing", "keep_optimizer_state"),
    *("report_to", "report_split", "default_ocr_extractor", "dataloader_num_workers", "withhold_toxic"),
    *("ppo_tie_patience", "from_recipe"),
    *(f"{stage}_{name}" for stage in STAGES for name in ("logging_steps", "eval_steps", "save_total_limit")),
}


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


def starts_again(folder: Path, overwrite: bool) -> bool:
    """Whether a run starts from nothing. A model is work too, even if the stages' folders were removed."""
    return overwrite or not ((folder / "model").exists() or any(has_work(folder / name) for name in STAGE_FOLDERS))


def rl_has_begun(folder: Path) -> bool:
    """Whether the RL stage has saved anything, after which its settings may not change."""
    return has_work(folder / "ppo") or (folder / "model").exists()


def may_mend_rewards(folder: Path) -> bool:
    """Whether a reward's code may change: if the RL stage has not used it, or if it is what stopped that stage."""
    last = None if is_finished(folder / "ppo") else last_checkpoint(folder / "ppo")
    return (last / STOPPED_IN_REWARD).exists() if last else not rl_has_begun(folder)


def read_record(folder: Path) -> dict[str, Any]:
    """Read `run.json`. One that is missing or damaged reads as empty."""
    try:
        record = job_folder(folder).read_record("facts")
    except (OSError, DamagedFile):
        return {}
    return record if isinstance(record.get("facts"), dict) else {}


def run_id(folder: Path, overwrite: bool) -> str:
    """Return the id of the run that resumes in this folder, or a new one."""
    return (None if overwrite else read_record(folder).get("id")) or uuid.uuid4().hex


def recorded_settings(folder: Path) -> dict[str, Any]:
    """Return the flat settings of the run in a folder. Empty if the folder is not a run's."""
    if settings := read_record(folder).get("settings"):
        return settings
    is_run = (folder / RECORD).exists() and (folder / "config.yaml").exists()
    return flatten(load_settings(folder / "config.yaml")) if is_run else {}


def settings_so_far(settings: Settings) -> dict[str, Any]:
    """Return the flat settings of the run that this command resumes. Empty if it starts a new one."""
    folder = Path(str(settings.output_dir))
    return {} if starts_again(folder, settings.overwrite_output_dir) else recorded_settings(folder)


def recorded_content(settings: RunSettings, flag: str) -> str | None:
    """Return the fingerprint of a flag's data in the run that this command resumes, if there is one."""
    folder = Path(str(settings.output_dir))
    if starts_again(folder, settings.overwrite_output_dir):
        return None
    return read_record(folder).get("facts", {}).get(f"the content of --{flag}")


def goes_on_from_format_1(settings: Settings) -> bool:
    """Whether this command resumes a run that 0.1.0 or 0.2.0 began."""
    return bool(settings_so_far(settings)) and read_record(Path(str(settings.output_dir))).get("format_version") == 1


def run_of(model: str) -> Path | None:
    """Find the run that holds a model, a stage or a checkpoint."""
    folder = Path(model).resolve()
    runs = (folder, *folder.parents[: 2 if folder.name.startswith("checkpoint-") else 1]) if folder.is_dir() else ()
    return next((run for run in runs if (run / RECORD).exists()), None)


def settings_of_stage(model: str) -> dict[str, Any]:
    """Return the flat settings of the run that trained a model. Empty if it is in no run's folder."""
    return recorded_settings(run) if (run := run_of(model)) else {}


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
    folder, fingerprints = Path(str(settings.output_dir)), _fingerprints(settings, data, processes)
    earlier: dict[str, Any] = {}
    if not starts_again(folder, settings.overwrite_output_dir):
        earlier = read_record(folder)
        _mend(folder)
    elif (folder / RECORD).exists():
        for name in (*_FOLDERS, *_FILES, COMPLETIONS, UNFINISHED):
            remove(folder / name)
    _write_record(folder, identity, as_kept(settings), fingerprints, earlier)
    write_config(settings)
    for scratch in folder.glob(".*.part"):
        remove(scratch)


def check_claim(settings: Settings, data: Mapping[str, str | None], processes: int, precision_was_auto: bool) -> None:
    """Refuse a folder that holds other files, or a run with other settings or data."""
    folder = Path(str(settings.output_dir))
    if not (folder / RECORD).exists():
        job_folder(folder).refuse_other_files([*_FOLDERS, *_FILES, "config.yaml"])
    elif not starts_again(folder, settings.overwrite_output_dir):
        free = ["mixed_precision"] if precision_was_auto else []
        if not rl_has_begun(folder):
            free += _unused_so_far(settings, has_trained_reward=has_work(folder / "reward"))
        may_mend = settings.ppo.skipped or may_mend_rewards(folder)  # without an RL stage, a reward only ranks
        _refuse_changes(folder, as_kept(settings), _fingerprints(settings, data, processes), free, may_mend)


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


def _write_record(
    folder: Path, identity: str, settings: Settings, fingerprints: dict[str, Any], earlier: Mapping[str, Any]
) -> None:
    """Write `run.json`. `earlier` is the record of the run that resumes, if any."""
    record = {
        **earlier,
        **STAMP,
        "id": identity,
        "facts": fingerprints,
        "recipe": earlier.get("recipe", {}) if earlier else None,
    }
    record["versions"] = with_current_versions(earlier.get("versions", []))
    write_json(folder / RECORD, record | {"settings": flatten(settings)})


def note(folder: Path, **entries: object) -> None:
    """Set entries of `run.json`, even of a damaged one."""
    write_json(folder / RECORD, read_record(folder) | entries)


def as_kept(settings: Settings) -> Settings:
    """Return the settings as a run stores them: with absolute paths, and without the flags that destroy."""
    paths = {
        name: str(Path(path).absolute()) for name in _PATHS if (path := getattr(settings, name)) and Path(path).exists()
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


def _fingerprints(settings: Settings, data: Mapping[str, str | None], processes: int) -> dict[str, Any]:
    """Fingerprint what the settings do not show: the data, the size of a step, local weights and the rewards' code."""
    fingerprints: dict[str, Any] = {f"the content of --{name}": value for name, value in data.items()}
    for name in STAGES:
        stage = getattr(settings, name)
        fingerprints[_step_size(name)] = (
            stage.per_device_train_batch_size * stage.gradient_accumulation_steps * processes
        )
    models = {"sft_model": settings.sft_model, "policy_model": settings.policy_model, "dip_model": settings.dip.model}
    for name, model in models.items():
        if model and Path(model).is_dir():
            files = files_of_spec(str(Path(model).absolute())).items()
            weights = {file: file_digest(path) for file, path in files if path.suffix in (".safetensors", ".bin")}
            fingerprints[f"the weights of --{name}"] = digest(weights)
    return fingerprints | files_of_rewards(
        [*parse_specs(settings.reward, settings.reward_options), *parse_specs(settings.aux_loss)]
    )


def files_of_rewards(specs: Sequence[Spec]) -> dict[str, str]:
    """Hash the plug-ins that SPECs name, the modules that those import, and the reward models."""
    fingerprints = {}
    for spec in specs:
        hashes = fingerprint(spec)
        if spec.plugin:
            for file, hashed in hashes.items():
                importer = "" if file == spec.plugin.name else f", which {spec.plugin.name} imports"
                fingerprints[f"{_CODE}{file}{importer}"] = hashed
        elif hashes:
            fingerprints[f"{_MODEL}{spec.source}"] = digest(hashes)
    return fingerprints


def _step_size(stage: str) -> str:
    return f"posts in a {stage} step (batch size x accumulation x processes)"


def _unused_so_far(settings: Settings, has_trained_reward: bool) -> list[str]:
    """Name the settings and fingerprints that no stage before RL has used, so that a mended reward keeps SFT."""
    names = [*CHANGE_RL_STAGE, *CHANGE_INFERENCE, "reward_options", _step_size("ppo")]
    if "strength" in settings.controls and not settings.sft_model:  # the first reward labelled SFT's references
        names = [name for name in names if name not in ("reward", "reward_options")]
    if not has_trained_reward:
        names += [*(name for name in flat_fields() if name.startswith("dip_")), _step_size("dip")]
        names.append("the content of --reward_data")
    return names


def _refuse_changes(
    folder: Path, settings: Settings, fingerprints: dict[str, Any], free: Collection[str], may_mend: bool
) -> None:
    """Refuse settings or fingerprints that differ from the recorded ones.

    `free` names further ones that may differ, and `may_mend` lets the rewards' code differ.
    """
    record = read_record(folder)
    if not record:
        logger.warning(
            "%s is damaged, and is written again. This time the data is compared by its path, not its content.",
            folder / RECORD,
        )
    free = {*free, *_FREE, *(_FINGERPRINTED if record else ())}
    if settings.sft_model and record.get("format_version") == 1:  # it recorded the preset's, and used the model's
        free |= set(LIMITS)
    # Checkpoints are the candidates for the best model, if one is chosen.
    free |= {f"{name}_save_steps" for name in STAGES if not getattr(settings, name).metric_for_best_model}
    # A setting that is newer than the run had the effect of its default.
    before = flatten(load_settings(None)) | recorded_settings(folder)
    now = flatten(settings)
    for values in (before, now):
        values["ocr_extractor"] = values["ocr_extractor"] or values["default_ocr_extractor"]
        values["reward_options"] = _training_options(values)
    compared = [name for name in now if name not in free]
    changes = differences({name: before[name] for name in compared}, {name: now[name] for name in compared}, "--")
    fingerprints = {name: value for name, value in fingerprints.items() if name not in free}
    recorded = {name: record.get("facts", {}).get(name, value) for name, value in fingerprints.items()}
    job_folder(folder).refuse_changes([*changes.values(), *_differences(recorded, fingerprints, may_mend)])


def _training_options(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the reward options that can change what is learnt, with a hash in place of each secret."""
    names = option_names(parse_specs(values["reward"]), parse_specs(values["ranker"]))
    return {
        reward: {name: _printable(name, value) for name, value in options.items()}
        for reward, options in deciding(values["reward_options"]).items()
        if reward in names
    }


def _printable(name: str, value: object) -> object:
    return f"(hash {digest(value)[:8]})" if is_private(name, value) else value


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], may_mend: bool) -> list[str]:
    changed = differences(before, now)
    mended = [name for name in changed if may_mend and name.startswith(_MENDABLE)]
    for name in mended:
        logger.warning("The run goes on, although %s has changed.", name)
    return [line for name, line in changed.items() if name not in mended]


def recipe_of(rewards: list[str], losses: list[str], code: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    """Build a recipe's record from the names of its rewards and losses, and their functions."""
    recipe: dict[str, Any] = {name: value for name, value in ((_REWARDS, rewards), (_LOSSES, losses)) if value}
    for name, function in code.items():
        recipe[f"{_CODE}{name}"] = source_digest(function)
        recipe |= {f"{_CODE}{name}, in `{used}`": hashed for used, hashed in used_by(function).items()}
    return recipe


def check_recipe(folder: Path, recipe: Mapping[str, Any], may_mend: bool) -> None:
    """Refuse a recipe whose rewards or losses are not those that the RL stage began with."""
    if (before := read_record(folder).get("recipe")) is not None:
        # A hash that an earlier release did not take cannot differ.
        unhashed = {name: recipe[name] for name in recipe if name.startswith(_MENDABLE) and name not in before}
        job_folder(folder).refuse_changes(_differences(before | unhashed, recipe, may_mend))


def recipe_parts(recipe: Mapping[str, Any]) -> list[str]:
    """Name the rewards and losses in a recipe's record."""
    parts = [part for name in (_REWARDS, _LOSSES) for entry in recipe.get(name, ()) for part in entry.split(" + ")]
    return [parse_spec(part).source for part in parts]


def with_recipe_noted(settings: Settings, folder: Path) -> Settings:
    """Set `from_recipe` to what the run in that folder has recorded of its recipe."""
    if (recipe := read_record(folder).get("recipe")) is None:
        return settings
    parts, named = recipe_parts(recipe), [parse_spec(spec).source for spec in settings.reward]
    return settings.model_copy(update={"from_recipe": [part for part in parts if part not in named] or parts})
