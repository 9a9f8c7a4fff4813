"""Export a run's `model/`, with its processor, ranker, toxicity filter and card, and say how to try it."""

import gc
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

from visp_trl import launch
from visp_trl.context.specs import check_usable, shareable
from visp_trl.data.messages import request_of, system_message_of
from visp_trl.data.rows import Row, images_of
from visp_trl.data.tables.cells import as_text
from visp_trl.data.task import brings_rows
from visp_trl.errors import UserError
from visp_trl.hub.cards import policy_card
from visp_trl.jobs.damage import files_of, model_damage
from visp_trl.jobs.recipes import announce
from visp_trl.migrations.formats import recorded_or_current
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.run import Run
from visp_trl.pipeline.run_folder import COMPLETIONS, OUTDATED, has_current_model, is_finished
from visp_trl.pipeline.run_record import note, read_record
from visp_trl.pipeline.stage_runner import record_policy
from visp_trl.policies.loading import export_policy, load_processor, policy_summary
from visp_trl.reports.report import Report
from visp_trl.scoring.fingerprints import files_of_rewards
from visp_trl.scoring.inference import known_columns
from visp_trl.scoring.ranker import RANKER_FILE, inspect_run_rewards, save_ranker, saved_rewards
from visp_trl.scoring.toxicity_filter import asked_filter, save_filter, update_filter, withholds
from visp_trl.storage import DamagedFile, atomic, remove, write_text
from visp_trl.trainers.checkpoints import flush

logger = logging.getLogger(__name__)


def export_model(run: Run) -> Path:
    """Write `model/`: the last stage's policy, with its processor, ranker, toxicity filter and card.

    A model that is there already is kept, and mended if it is damaged. After training on, it is replaced.

    Args:
        run: An open run whose last stage is finished.

    Returns:
        The model's folder.
    """
    announce("export", run)
    model, last = run.folder / "model", run.folder / ("sft" if run.settings.ppo.skipped else "ppo")
    if not launch.state().is_main_process:
        return model
    gc.collect()  # the last stage's trainer is full of cycles, and holds gigabytes
    if not has_current_model(run.folder):
        if not is_finished(last):
            raise UserError(f"{last} is not finished, so there is no model to export. Call `train_{last.name}` first.")
        with _replacing(model) if model.exists() else atomic(model) as scratch:
            _export(run, last, scratch)
            save_filter(asked_filter(run.settings), scratch)
            write_card(scratch, run.inputs)
            flush(scratch)
        if (run.folder / OUTDATED).exists():
            for name in ("report.json", "report.html", OUTDATED):
                remove(run.folder / name)
    else:
        if problem := _damage(model):
            _mend(run, last, model, problem)
        if has_other_ranker := _has_other_ranker(run, model):
            _renew_ranker(run, model)
        if update_filter(model, run.settings) or problem or has_other_ranker:
            write_card(model, run.inputs)
    record_policy(model, "model", run.inputs, run.recipe_rewards)
    note(run.folder, ranker=files_of_rewards(run.inputs.ranker))
    return model


def write_card(folder: Path, inputs: Inputs, report: Report | None = None) -> None:
    """Write the model's card, with the figures of its report if it has one."""
    policy, processor = policy_summary(folder), load_processor(folder)
    settings, trained_on = inputs.settings, inputs.splits.train
    card = policy_card(policy, processor, settings, saved_rewards(folder), report, withholds(folder), trained_on)
    if read_record(settings.folder).get("recipe"):
        card += "\nIts recipe gave PPO rewards or losses of its own, which these settings do not show.\n"
    write_text(folder / "README.md", card)


def _damage(model: Path) -> str | None:
    if problem := model_damage(model, RANKER_FILE, "visp_processor.json", "tokenizer_config.json"):
        return problem
    try:
        saved_rewards(model)
    except DamagedFile:
        return f"{model / RANKER_FILE} is damaged"
    return None


def _has_other_ranker(run: Run, model: Path) -> bool:
    """Whether the model was saved with other rewards as its ranker, or their files have changed since."""
    before, now = read_record(run.folder).get("ranker", {}), files_of_rewards(run.inputs.ranker)
    return recorded_or_current(before, now) != now or len(saved_rewards(model)) != len(run.inputs.ranker)


def _renew_ranker(run: Run, model: Path) -> None:
    """Save the ranker again, with the filter that may share its weights, and drop the report that it shaped."""
    logger.warning("The ranker has changed, so it is saved again, and the model is scored again.")
    for name in ("report.json", COMPLETIONS):
        remove(run.folder / name)
    with TemporaryDirectory(".part", ".model.", run.folder) as name:
        _save_ranker(run, scratch := Path(name))
        save_filter(asked_filter(run.settings), scratch)
        flush(scratch)
        remove(model / "ranker")
        for path in scratch.iterdir():
            remove(model / path.name)
            path.replace(model / path.name)


def _mend(run: Run, stage: Path, model: Path, problem: str) -> None:
    if not is_finished(stage):
        raise UserError(
            f"{problem}, and {stage}, from which it was exported, is gone. Restore either, or pass "
            "--overwrite_output_dir to train again."
        )
    logger.warning("%s, so the model is exported again.", problem)
    with _replacing(model) as scratch:
        _export(run, stage, scratch)
        flush(scratch)


@contextmanager
def _replacing(model: Path) -> Iterator[Path]:
    """Yield a scratch folder, whose files then replace the model's. Whatever else the user has put there stays."""
    with TemporaryDirectory(".part", ".model.", model.parent) as name:
        yield Path(name)
        places = {model / path.relative_to(name): path for path in files_of(Path(name))}
        for place, path in places.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            path.replace(place)
        for path in list(model.glob("ranker/*/**/*")):
            if path.is_file() and path not in places:  # an earlier ranker's
                path.unlink()


def _export(run: Run, stage: Path, folder: Path) -> None:
    export_policy(stage, folder, run.inputs.processor, run.settings.lora_export == "adapter")
    record_policy(folder, "model", run.inputs, run.recipe_rewards)
    _save_ranker(run, folder)


def _save_ranker(run: Run, folder: Path) -> None:
    """Copy the ranker into a model's folder."""
    save_ranker(inspect_run_rewards(run.inputs.ranker, run.folder), folder)


def next_steps(folder: Path, inputs: Inputs) -> str:
    """Return the lines that end a run: where its results are, and a command that tries its model."""
    places = {"Model": folder / "model", "Report": folder / "report.html"}
    lines = [f"{name + ':':<8}{path}" for name, path in places.items() if path.exists()]
    return "\n".join(["", *lines, f"{'Next:':<8}{shlex.join(_generate_command(folder / 'model', inputs))}"])


def _generate_command(model: Path, inputs: Inputs) -> list[str]:
    """Build a `visp generate` command for one of the run's own images, a held-out one if there is any."""
    settings, processor = inputs.settings, inputs.processor
    row = next(split[0] for name in ("test", "validation", "train") if len(split := inputs.splits[name]))
    if settings.data is None and brings_rows(settings):  # it has only descriptions
        row = row | {"image": str(files("sklearn.datasets.images") / "china.jpg"), "target": None}
    words = ["visp", "generate", "--model", str(model), *(["--image", *images_of(row)] if images_of(row) else [])]
    if row.get("target") and "target" in known_columns(processor):
        words += _flag("--target", row["target"])
    if (system_prompt := system_message_of(row)) not in ("", processor.system_prompt):
        words += _flag("--system_prompt", system_prompt)
    for name in processor.prompt_columns:
        if name == "prompt":
            words += _flag("--prompt", as_text(request_of(row)))
        elif name != "target" and name in row:
            cell = ", ".join(map(str, row[name])) if isinstance(row[name], list) else row[name]
            words += _flag("--field", f"{name}={cell}")
    for part, spec in processor.extractors.items():
        words += _part_flags(part, getattr(settings, f"{part}_extractor") or spec, row)
    return words + _ranker_flags(model, inputs)


def _part_flags(part: str, spec: str, row: Row) -> list[str]:
    """Name an extractor's unsaved weights; or give the table's cell, if there is no image or no tool to read it."""
    cell = row.get(part)
    with suppress(UserError):
        check_usable(part, spec)
        if images_of(row) or not cell:
            return [] if shareable(spec) == spec else [f"--{part}_extractor", spec]
    if part == "objects" and isinstance(cell, list) and all(isinstance(name, str) for name in cell):
        return ["--objects", *cell]
    return _flag(f"--{part}", as_text(cell))


def _ranker_flags(model: Path, inputs: Inputs) -> list[str]:
    """Name the ranker's plug-ins again. A ranker that may need a secret is passed over."""
    decoding = inputs.processor.decoding
    plugins = [spec.source for spec in inputs.ranker if spec.plugin]
    if any(entry.withheld for entry in saved_rewards(model)):
        return ["--k", "1"] if decoding.method == "sample" and decoding.k > 1 else []
    return ["--reward", *plugins] if plugins and decoding.method != "greedy" and decoding.k > 1 else []


def _flag(name: str, value: str) -> list[str]:
    value = "".join(letter if letter.isprintable() else " " for letter in value)
    return [f"{name}={value}"] if value.startswith("-") else [name, value]
