"""`run.json`: what a run is, so that another command is not mistaken for it."""

import inspect
import logging
import uuid
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from visp_trl.errors import UserError
from visp_trl.scoring.loading import option_names, parse_spec
from visp_trl.settings.loading import flatten, load_settings
from visp_trl.settings.reward_options import deciding, is_private
from visp_trl.settings.schema import STAGES, HubSettings, ReportSettings, Settings
from visp_trl.storage import STAMP, DamagedFile, check_format, digest, file_digest, read_json, write_json

logger = logging.getLogger(__name__)

RECORD = "run.json"
PATHS = ("output_dir", "data", "reward_data", "reward_images", "extra_text")
_CODE = "the code of "
# The facts stand for these: data is compared by content, and batch sizes by the size of a whole step.
_IN_FACTS = {
    *PATHS[1:],
    "dip_borrow_missing_images",
    *(f"{stage}_{name}" for stage in STAGES for name in ("per_device_train_batch_size", "gradient_accumulation_steps")),
}
# These do not change what is learnt.
_FREE = {
    *HubSettings.model_fields,
    *ReportSettings.model_fields.keys() - {"reward_options"},
    *("output_dir", "overwrite_output_dir", "use_cpu", "threads", "gradient_checkpointing", "keep_optimizer_state"),
    *("report_to", "report_split", "default_ocr_extractor", "dataloader_num_workers", "withhold_toxic"),
    "ppo_tie_patience",
    *(f"{stage}_{name}" for stage in STAGES for name in ("logging_steps", "eval_steps", "save_total_limit")),
}


def read_record(folder: Path) -> dict[str, Any]:
    """Empty if there is none, or if it is damaged."""
    try:
        record = read_json(folder / RECORD)
    except (OSError, DamagedFile):
        return {}
    if not (isinstance(record, dict) and isinstance(record.get("format_version"), int)):
        return {}
    check_format(record["format_version"], folder)
    return record if isinstance(record.get("facts"), dict) else {}


def run_id(folder: Path, starts_again: bool) -> str:
    return (None if starts_again else read_record(folder).get("id")) or uuid.uuid4().hex


def write_record(folder: Path, identity: str, settings: Settings, facts: dict[str, Any], recipe: Any) -> None:
    record = {**STAMP, "id": identity, "facts": facts, "recipe": recipe}
    write_json(folder / RECORD, record | {"settings": flatten(settings)})


def facts_of(settings: Settings, data: Mapping[str, str | None], processes: int) -> dict[str, Any]:
    facts: dict[str, Any] = {f"the content of --{name}": value for name, value in data.items()}
    for name in STAGES:
        stage = getattr(settings, name)
        size = stage.per_device_train_batch_size * stage.gradient_accumulation_steps * processes
        facts[f"posts in a {name} step (batch size x accumulation x processes)"] = size
    plugins = [spec.plugin for spec in map(parse_spec, settings.reward) if spec.plugin]
    plugins += [Path(spec.source).expanduser() for spec in map(parse_spec, settings.aux_loss)]
    return facts | {f"{_CODE}{plugin.name}": file_digest(plugin) for plugin in plugins if plugin.is_file()}


def code_digest(function: Callable[..., Any]) -> str:
    """A hash of a function's source, or of a callable object's class."""
    code = function if inspect.isroutine(function) else getattr(function, "func", type(function))
    try:
        return digest(inspect.getsource(code))
    except (OSError, TypeError):  # typed at a prompt, or compiled
        return digest(getattr(code, "__qualname__", ""))


def refuse_changes(
    folder: Path, settings: Settings, facts: dict[str, Any], free: Collection[str], may_mend: bool
) -> None:
    """`free` names further settings that may differ, and `may_mend` lets the rewards' code differ."""
    record = read_record(folder)
    if not record:
        logger.warning(
            "%s is damaged, and is written again. This time the data is compared by its path, not its content.",
            folder / RECORD,
        )
    free = {*free, *_FREE, *(_IN_FACTS if record else ())}
    # Checkpoints are the candidates for the best model, if one is chosen.
    free |= {f"{name}_save_steps" for name in STAGES if not getattr(settings, name).metric_for_best_model}
    # A setting that is newer than the run had the effect of its default.
    before = flatten(load_settings(None)) | (record.get("settings") or flatten(load_settings(folder / "config.yaml")))
    now = flatten(settings)
    for values in (before, now):
        values["ocr_extractor"] = values["ocr_extractor"] or values["default_ocr_extractor"]
        values["reward_options"] = _training_options(values)
    changes = [
        f"--{name}: was {before[name]!r}, now {now[name]!r}"
        for name in now
        if name not in free and before[name] != now[name]
    ]
    recorded = {name: record.get("facts", {}).get(name, value) for name, value in facts.items()}
    _refuse(folder, changes + _differences(recorded, facts, may_mend))


def _training_options(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Those that can change what is learnt, with a hash in place of what must not be printed."""
    names = option_names(values["reward"], values["ranker"])
    return {
        reward: {name: f"(hash {digest(one)[:8]})" if is_private(name, one) else one for name, one in own.items()}
        for reward, own in deciding(values["reward_options"]).items()
        if reward in names
    }


def record_recipe(folder: Path, recipe: dict[str, Any], has_begun: bool, may_mend: bool) -> None:
    """What a recipe gave PPO beyond the settings. Once PPO has begun, that too must stay the same."""
    record = read_record(folder)
    if has_begun and record["recipe"] is not None:
        _refuse(folder, _differences(record["recipe"], recipe, may_mend))
    write_json(folder / RECORD, record | {"recipe": recipe})


def recipe_of(rewards: list[str], losses: list[str], code: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    named = {"the recipe's rewards": rewards, "the recipe's losses": losses}
    hashes = {f"{_CODE}{name}": code_digest(function) for name, function in code.items()}
    return {name: value for name, value in named.items() if value} | hashes


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], may_mend: bool) -> list[str]:
    changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    mended = [name for name in changed if may_mend and name.startswith(_CODE)]
    for name in mended:
        logger.warning("The run goes on, although %s has changed.", name)
    return [f"{name}: was {before.get(name)}, now {now.get(name)}" for name in changed if name not in mended]


def _refuse(folder: Path, changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"{folder} holds a run with other settings or data:\n  " + "\n  ".join(changes) + "\nChoose another "
            "--output_dir (--sft_model and --reward can reuse this run's stages), or pass --overwrite_output_dir to "
            "delete that run."
        )
