"""A run's folder: what it holds, and whether a command may go on in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from visp_trl.errors import UserError
from visp_trl.scoring.loading import parse_spec
from visp_trl.settings.loading import flatten, load_settings, to_yaml
from visp_trl.settings.schema import STAGES, HubSettings, ReportSettings, Settings
from visp_trl.storage import (
    FORMAT_VERSION,
    check_format,
    digest,
    file_digest,
    read_json,
    remove,
    write_json,
    write_text,
)
from visp_trl.trainers.checkpoints import last_checkpoint

RESULT = "result.json"
STAGE_FOLDERS = ("reward", "sft", "ppo")
_OUTPUTS = (
    *STAGE_FOLDERS,
    "model",
    "metrics.jsonl",
    "samples.jsonl",
    "predictions.jsonl",
    "report.json",
    "report.html",
)
_PATHS = ("output_dir", "data", "reward_data", "reward_images", "extra_text")
# These do not change what is learnt. Data is compared by content, and batch sizes by the size of a whole step.
_FREE = {
    *_PATHS,
    *HubSettings.model_fields,
    *("overwrite_output_dir", "use_cpu", "threads", "gradient_checkpointing", "report_to", "report_split"),
    *ReportSettings.model_fields,
    *(f"{stage}_{name}" for stage in STAGES for name in ("per_device_train_batch_size", "gradient_accumulation_steps")),
    *(f"{stage}_{name}" for stage in STAGES for name in ("logging_steps", "save_total_limit")),
}


def is_finished(stage_folder: Path) -> bool:
    return (stage_folder / RESULT).exists()


def fingerprint(splits: Any) -> str | None:
    """A hash of the rows and of their images' content, wherever the files are."""
    if splits is None:
        return None
    return digest([[row | {"image": file_digest(row["image"])} for row in split] for split in splits.values()])


@contextmanager
def claim(settings: Settings, data: dict[str, str | None], processes: int, precision_was_auto: bool) -> Iterator[None]:
    """Lock the folder and record the run in it, unless it holds other work."""
    folder = Path(str(settings.output_dir))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another run is working in {folder}. Wait for it, or choose another --output_dir.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir.") from None
    with lock:
        facts = _facts(settings, data, processes)
        if not (folder / "run.json").exists():
            _refuse_foreign_files(folder)
        elif settings.overwrite_output_dir or not any(_has_work(folder / name) for name in STAGE_FOLDERS):
            _clear(folder, settings)
        else:
            _refuse_changes(folder, settings, facts, precision_was_auto)
        paths = {
            name: str(Path(path).absolute())
            for name in _PATHS
            if (path := getattr(settings, name)) and Path(path).exists()
        }
        write_json(folder / "run.json", {"format_version": FORMAT_VERSION, "facts": facts})
        write_text(folder / "config.yaml", to_yaml(settings.model_copy(update=paths | {"overwrite_output_dir": False})))
        for scratch in folder.glob(".*.part"):
            remove(scratch)
        yield


def _has_work(stage_folder: Path) -> bool:
    return is_finished(stage_folder) or last_checkpoint(stage_folder) is not None


def _facts(settings: Settings, data: dict[str, str | None], processes: int) -> dict[str, Any]:
    facts: dict[str, Any] = {f"the content of --{name}": value for name, value in data.items()}
    for name in STAGES:
        stage = getattr(settings, name)
        size = stage.per_device_train_batch_size * stage.gradient_accumulation_steps * processes
        facts[f"posts in a {name} step (batch size x accumulation x processes)"] = size
    plugins = [spec.plugin for spec in map(parse_spec, settings.reward) if spec.plugin and spec.plugin.is_file()]
    return facts | {f"the code of {plugin.name}": file_digest(plugin) for plugin in plugins}


def _refuse_foreign_files(folder: Path) -> None:
    if taken := [name for name in (*_OUTPUTS, "config.yaml") if (folder / name).exists()]:
        raise UserError(
            f"{folder} is not a run's folder, and a run would replace its {taken[0]}. Choose another --output_dir."
        )


def _clear(folder: Path, settings: Settings) -> None:
    needed = [
        settings.sft_model,
        settings.dip.model,
        settings.data,
        *(parse_spec(spec).location for spec in settings.reward + settings.ranker),
    ]
    for path in (Path(name).resolve() for name in needed if name):
        if any(path.is_relative_to(folder.resolve() / output) for output in _OUTPUTS):
            raise UserError(
                f"Starting again in {folder} would delete {path}, which this run needs. Choose another --output_dir."
            )
    for name in _OUTPUTS:
        remove(folder / name)


def _refuse_changes(folder: Path, settings: Settings, facts: dict[str, Any], precision_was_auto: bool) -> None:
    recorded = read_json(folder / "run.json")
    check_format(recorded["format_version"], folder)
    free = _FREE | ({"mixed_precision"} if precision_was_auto else set())
    # Checkpoints are the candidates for the best model, if one is chosen.
    free |= {f"{name}_save_steps" for name in STAGES if not getattr(settings, name).metric_for_best_model}
    before, now = flatten(load_settings(folder / "config.yaml")), flatten(settings)
    changes = [
        f"--{name}: was {before[name]!r}, now {now[name]!r}"
        for name in now
        if name not in free and before[name] != now[name]
    ]
    for name, value in facts.items():
        # A plug-in that failed before PPO saved anything can be mended.
        if recorded["facts"].get(name, value) != value and ("code" not in name or _has_work(folder / "ppo")):
            changes.append(f"{name}: was {recorded['facts'][name]}, now {value}")
    if changes:
        raise UserError(
            f"{folder} holds a run with other settings or data:\n  " + "\n  ".join(changes) + "\nChoose another "
            "--output_dir (--sft_model and --reward can reuse this run's stages), or pass --overwrite_output_dir to "
            "delete that run."
        )
