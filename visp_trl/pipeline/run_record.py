"""A run's `run.json` and `config.yaml`: read and write them, and refuse to resume with other settings or data."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from visp_trl import launch
from visp_trl.errors import UserError
from visp_trl.jobs.disk_space import rows_per_step
from visp_trl.jobs.folder import differences
from visp_trl.jobs.versions import with_current_versions
from visp_trl.migrations.formats import earlier_preset_steps, recorded_or_current, unheeded_settings
from visp_trl.pipeline import run_folder
from visp_trl.pipeline.run_folder import RECORD, job_folder, starts_again
from visp_trl.scoring.fingerprints import CODE_OF, MODEL_IN, files_of_rewards, files_of_spec
from visp_trl.scoring.specs import option_names, parse_spec, parse_specs
from visp_trl.settings.ablations import CHANGE_INFERENCE, CHANGE_RL_STAGE
from visp_trl.settings.loading import RECIPE_FLAGS, flat_fields, flatten, load_settings, to_yaml
from visp_trl.settings.reward_options import deciding, is_private
from visp_trl.settings.schema import STAGES, HubSettings, ReportSettings, RunSettings, Settings, Stage
from visp_trl.storage import STAMP, DamagedFile, digest, file_digest, write_json, write_text
from visp_trl.trainers import checkpoints

logger = logging.getLogger(__name__)

_PATHS = ("output_dir", "data", "reward_data", "reward_images", "extra_text")
_MENDABLE = (CODE_OF, MODEL_IN)
RECIPE_REWARDS, RECIPE_LOSSES = "the recipe's rewards", "the recipe's losses"
# Fingerprints stand for these: data is compared by content, and batch sizes by the size of a whole step.
_FINGERPRINTED = {
    *_PATHS[1:],
    "dip_borrow_missing_images",
    *(f"{stage}_{name}" for stage in STAGES for name in ("per_device_train_batch_size", "gradient_accumulation_steps")),
}
# These do not change what is learnt.
FREE = {
    *HubSettings.model_fields,
    *ReportSettings.model_fields.keys() - {"reward_options"},
    *("output_dir", "overwrite_output_dir", "use_cpu", "threads", "gradient_checkpointing", "keep_optimizer_state"),
    *("report_to", "report_split", "default_ocr_extractor", "dataloader_num_workers", "withhold_toxic"),
    *("ppo_tie_patience", RECIPE_FLAGS, "from_recipe", "fetch_images"),
    *(f"{stage}_{name}" for stage in STAGES for name in ("logging_steps", "eval_steps", "save_total_limit")),
}


def read_record(folder: Path) -> dict[str, Any]:
    """Read `run.json`. One that is missing or damaged reads as empty."""
    try:
        record = job_folder(folder).read_record("facts")
    except (OSError, DamagedFile):
        return {}
    return record if isinstance(record.get("facts"), dict) else {}


def note(folder: Path, **entries: object) -> None:
    """Set entries of `run.json`, even of a damaged one."""
    write_json(folder / RECORD, read_record(folder) | entries)


def recorded_settings(folder: Path) -> dict[str, Any]:
    """Return the flat settings of the run in a folder. Empty if the folder is not a run's."""
    if settings := read_record(folder).get("settings"):
        return settings
    is_run = (folder / RECORD).exists() and (folder / "config.yaml").exists()
    return flatten(load_settings(folder / "config.yaml")) if is_run else {}


def settings_of_stage(model: str) -> dict[str, Any]:
    """Return the flat settings of the run that trained a model. Empty if it is in no run's folder."""
    return recorded_settings(run) if (run := run_folder.run_of(model)) else {}


def settings_so_far(settings: Settings) -> dict[str, Any]:
    """Return the flat settings of the run that this command resumes. Empty if it starts a new one."""
    return {} if starts_again(settings) else recorded_settings(settings.folder)


def unheeded_so_far(settings: Settings) -> list[str]:
    """Name those of the `settings_so_far` that say nothing of how the run was trained."""
    return unheeded_settings(settings_so_far(settings), read_record(settings.folder).get("format_version"))


def with_steps_as_begun(settings: Settings, runs: Iterable[Path]) -> Settings:
    """Keep the steps of RL that these runs took from an earlier preset, or today's would replace a finished model."""
    if "ppo_max_steps" in settings.given or settings.overwrite_output_dir:
        return settings
    recorded = [recorded_settings(run).get("ppo_max_steps", 0) for run in runs if run_folder.rl_has_begun(run)]
    if not (steps := earlier_preset_steps(settings.ppo.max_steps, recorded)):
        return settings
    logger.info("RL began here with %d steps, and keeps them. To train on, raise --ppo_max_steps.", steps)
    return settings.model_copy(update={"ppo": settings.ppo.model_copy(update={"max_steps": steps})})


def trains_on(settings: Settings) -> bool:
    """Whether this command gives a finished run more steps of RL than it had, which may have been none."""
    steps = _finished_rl_steps(settings)
    return steps is not None and settings.ppo.max_steps > steps


def _finished_rl_steps(settings: Settings) -> int | None:
    if not (so_far := settings_so_far(settings)):
        return None
    stage = Stage(max_steps=so_far["ppo_max_steps"], num_train_epochs=so_far["ppo_num_train_epochs"])
    return 0 if stage.skipped else run_folder.planned_steps(settings.folder / "ppo")


def recorded_content(settings: RunSettings, flag: str) -> str | None:
    """Return the fingerprint of a flag's data in the run that this command resumes, if there is one."""
    return _record_so_far(settings).get("facts", {}).get(f"the content of --{flag}")


def _record_so_far(settings: RunSettings) -> dict[str, Any]:
    return {} if starts_again(settings) else read_record(settings.folder)


def claim(settings: Settings, identity: str, data: Mapping[str, str | None]) -> None:
    """Record the run in its locked folder, once `check_claim` has passed.

    Args:
        settings: The run's settings.
        identity: The run's id, by which an upload knows its repository.
        data: The fingerprint of each data flag's rows.
    """
    earlier, fingerprints = _record_so_far(settings), _fingerprints(settings, data)
    reopens = trains_on(settings)
    run_folder.tidy(settings)
    if reopens:  # in this order, a kill at any point leaves a run that the same command goes on with
        (settings.folder / run_folder.OUTDATED).touch()
    record = {
        "id": identity,
        "facts": fingerprints,
        "recipe": earlier.get("recipe", {}) if earlier else None,
        "trainers": earlier.get("trainers", {}),
        "versions": with_current_versions(earlier.get("versions", [])),
        "settings": flatten(as_kept(settings)),
    }
    write_json(settings.folder / RECORD, {**earlier, **STAMP, **record})
    write_config(settings)
    if reopens:
        (settings.folder / "ppo" / run_folder.RESULT).unlink(missing_ok=True)


def as_kept(settings: Settings) -> Settings:
    """Return the settings as a run stores them: with absolute paths, and without the flags that destroy."""
    paths = {
        name: str(Path(path).absolute()) for name in _PATHS if (path := getattr(settings, name)) and Path(path).exists()
    }
    return settings.model_copy(update=paths | {"overwrite_output_dir": False, "hub_replace": False})


def write_config(settings: Settings) -> None:
    """Write `config.yaml`, unless it says the same already, as it is often the command's own `--config`."""
    path = settings.folder / "config.yaml"
    settings = with_recorded_recipe(as_kept(settings), path.parent)
    with suppress(UserError):
        if load_settings(path) == settings:
            return
    write_text(path, to_yaml(settings))


def _fingerprints(settings: Settings, data: Mapping[str, str | None]) -> dict[str, Any]:
    """Fingerprint what the settings do not show: the data, the size of a step, local weights and the rewards' code."""
    fingerprints: dict[str, Any] = {f"the content of --{name}": value for name, value in data.items()}
    for name in STAGES:
        fingerprints[_step_size(name)] = rows_per_step(getattr(settings, name), launch.state().num_processes)
    models = {"sft_model": settings.sft_model, "policy_model": settings.policy_model, "dip_model": settings.dip.model}
    if not (settings.sft_model or settings.policy_model):
        models |= {"text_model": settings.text_model, "image_encoder": settings.image_encoder}
    if not settings.dip.model:
        models |= {"dip_text_model": settings.dip.text_model, "dip_image_model": settings.dip.image_model}
    for name, model in models.items():
        if model and Path(model).is_dir():
            files = files_of_spec(str(Path(model).absolute())).items()
            weights = {file: file_digest(path) for file, path in files if path.suffix in (".safetensors", ".bin")}
            fingerprints[f"the weights of --{name}"] = digest(weights)
    specs = [*parse_specs(settings.reward, settings.reward_options), *parse_specs(settings.aux_loss)]
    return fingerprints | files_of_rewards(specs)


def _step_size(stage: str) -> str:
    return f"posts in a {stage} step (batch size x accumulation x processes)"


def check_claim(settings: Settings, data: Mapping[str, str | None], precision_was_auto: bool) -> None:
    """Refuse a folder that holds other files, or a run with other settings or data.

    Args:
        settings: The run's settings.
        data: The fingerprint of each data flag's rows.
        precision_was_auto: If so, the run may resume in another precision.
    """
    folder = settings.folder
    run_folder.refuse_foreign(folder)
    if starts_again(settings):
        return
    if not (record := read_record(folder)):
        logger.warning(
            "%s is damaged, and is written again. This time the data is compared by its path, not its content.",
            folder / RECORD,
        )
    free = {*_free_to_change(settings, precision_was_auto), *(_FINGERPRINTED if record else ())}
    # A setting that is newer than the run had the effect of its default.
    before = _comparable(flatten(load_settings(None)) | recorded_settings(folder))
    now = {name: value for name, value in _comparable(flatten(as_kept(settings))).items() if name not in free}
    compared = {*now, *before.get(RECIPE_FLAGS, ())} - free
    changes = list(differences({name: before[name] for name in before if name in compared}, now, "--").values())
    fingerprints = {name: value for name, value in _fingerprints(settings, data).items() if name not in free}
    # Until an RL stage has used it, a reward only ranks.
    may_mend = settings.ppo.skipped or _finished_rl_steps(settings) == 0 or run_folder.may_mend_rewards(folder)
    changes += _differences(recorded_or_current(record.get("facts", {}), fingerprints), fingerprints, may_mend)
    if any(change.startswith(("--ppo_max_steps:", "--ppo_num_train_epochs:")) for change in changes):
        changes.append("(A finished run trains on if --ppo_max_steps is raised.)")
    job_folder(folder).refuse_changes(changes)
    if trains_on(settings):
        _check_training_on(settings)


def _check_training_on(settings: Settings) -> None:
    """Refuse to train on if what that would start from has been removed or damaged."""
    if _finished_rl_steps(settings):
        last = checkpoints.last_checkpoint(settings.folder / "ppo")
        problem = checkpoints.damage(last) if last else f"{settings.folder / 'ppo'} has no checkpoint"
    else:
        is_lost = run_folder.has_current_model(settings.folder) and not run_folder.is_finished(settings.folder / "sft")
        problem = f"{settings.folder / 'sft'} is gone" if is_lost else None
    if problem:
        raise UserError(
            f"{problem}, so the run cannot train on. Start another from its model: pass --sft_model "
            f"{settings.folder / 'model'} and a new --output_dir."
        )


def _free_to_change(settings: Settings, precision_was_auto: bool) -> list[str]:
    """Name the settings and fingerprints that may differ. Those that only RL uses may, until it has begun."""
    names = [*FREE, *unheeded_so_far(settings), *(["mixed_precision"] if precision_was_auto else [])]
    # Checkpoints are the candidates for the best model, if one is chosen.
    names += [f"{name}_save_steps" for name in STAGES if not getattr(settings, name).metric_for_best_model]
    adds_rl = trains_on(settings) and not _finished_rl_steps(settings)
    if run_folder.rl_has_begun(settings.folder) and not adds_rl:
        return [*names, "ppo_max_steps", "ppo_early_stopping_patience"] if trains_on(settings) else names
    names += [*CHANGE_RL_STAGE, *CHANGE_INFERENCE, "reward_options", _step_size("ppo")]
    names += [name for name in settings.recipe_options if name.startswith("ppo_")]
    if settings.sft.is_chosen_by_reward and not settings.sft_model:
        names = [name for name in names if name not in ("reward", "reward_options", *CHANGE_INFERENCE)]
    if "strength" in settings.controls and not settings.sft_model:  # the first reward labelled SFT's references
        names = [name for name in names if name not in ("reward", "reward_options")]
    if not run_folder.has_work(settings.folder / "reward"):
        names += [name for name in flat_fields() if name.startswith("dip_")]
        names += [_step_size("dip"), "the content of --reward_data"]
        names += [f"the weights of --dip_{tower}_model" for tower in ("text", "image")]
    return names


def _comparable(values: dict[str, Any]) -> dict[str, Any]:
    """Resolve the OCR tool, and keep the reward options that can change what is learnt, with secrets hashed."""
    names = option_names(parse_specs(values["reward"]), parse_specs(values["ranker"]))
    kept = {
        reward: {name: _printable(name, value) for name, value in options.items()}
        for reward, options in deciding(values["reward_options"]).items()
        if reward in names
    }
    ocr = values["ocr_extractor"] or values["default_ocr_extractor"]
    return values | {"ocr_extractor": ocr, "reward_options": kept}


def _printable(name: str, value: object) -> object:
    return f"(hash {digest(value)[:8]})" if is_private(name, value) else value


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], may_mend: bool) -> list[str]:
    changed = differences(before, now)
    mended = [name for name in changed if may_mend and name.startswith(_MENDABLE)]
    for name in mended:
        logger.warning("The run goes on, although %s has changed.", name)
    return [line for name, line in changed.items() if name not in mended]


def check_recipe(folder: Path, recipe: Mapping[str, Any], may_mend: bool) -> None:
    """Refuse a recipe whose rewards or losses are not those that the RL stage began with."""
    if (before := read_record(folder).get("recipe")) is not None:
        hashes = {name: value for name, value in recipe.items() if name.startswith(_MENDABLE)}
        job_folder(folder).refuse_changes(_differences(before | recorded_or_current(before, hashes), recipe, may_mend))


def recipe_parts(recipe: Mapping[str, Any]) -> list[str]:
    """Name the rewards and losses in a recipe's record."""
    entries = [*recipe.get(RECIPE_REWARDS, ()), *recipe.get(RECIPE_LOSSES, ())]
    return [parse_spec(part).source for entry in entries for part in entry.split(" + ")]


def with_recorded_recipe(settings: Settings, folder: Path) -> Settings:
    """Set `from_recipe` to what the run in that folder has recorded of its recipe."""
    if (recipe := read_record(folder).get("recipe")) is None:
        return settings
    parts, named = recipe_parts(recipe), [parse_spec(spec).source for spec in settings.reward]
    return settings.model_copy(update={"from_recipe": [part for part in parts if part not in named] or parts})
