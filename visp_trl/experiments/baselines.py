"""Run one baseline: fine-tune it if it is of that kind, generate its completions, and report on them."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import set_seed

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import run_extractors
from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import REQUIRED, read_examples
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits, by_split
from visp_trl.data.task import load_task
from visp_trl.errors import UserError
from visp_trl.evaluation.scorers import load_detector
from visp_trl.experiments import baseline_models
from visp_trl.experiments.baseline_models import BaselineModel
from visp_trl.experiments.baseline_training import CHECKPOINTS, SCHEDULE, fine_tune
from visp_trl.jobs.damage import model_damage
from visp_trl.jobs.fingerprints import fingerprint_splits, images_of
from visp_trl.jobs.folder import JobFolder, differences
from visp_trl.jobs.outputs import check_outputs
from visp_trl.launch import refuse_sharding_launcher
from visp_trl.migrations.stopped_runs import resumed_run_splits
from visp_trl.models.pretrained import public_name
from visp_trl.pipeline.run_folder import named_inputs
from visp_trl.reports.independence import check_judge
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import DecodingUsed, Metadata, Report
from visp_trl.reports.scored_rows import LEFT_OUT, PREDICTIONS, ScoredRows, report_columns
from visp_trl.reports.writing import write_report
from visp_trl.runtime import autocast, choose_device, derive_seed, resolve_precision, set_threads, tune_allocator
from visp_trl.scoring.fingerprints import fingerprint as fingerprint_of_model
from visp_trl.scoring.specs import option_names
from visp_trl.settings.baselines import BaselineSettings
from visp_trl.settings.loading import column_map
from visp_trl.settings.reward_options import refuse_unknown_rewards
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import DamagedFile, digest, read_json, write_json
from visp_trl.trainers.checkpoints import last_checkpoint, last_intact

logger = logging.getLogger(__name__)

_KINDS: dict[str, Any] = {
    "causal": baseline_models.Causal,
    "seq2seq": baseline_models.Seq2Seq,
    "captioner": baseline_models.Captioner,
    "completion": baseline_models.BaseLM,
    "chat": baseline_models.Chat,
    "vision_chat": baseline_models.VisionChat,
}
BASELINE_RECORD = "baseline.json"
_FILES = (BASELINE_RECORD, PREDICTIONS, LEFT_OUT, "report.json", "report.html")
_WEIGHTS = "model (the content of its files)"
# These may differ when a baseline goes on. The data is compared by content.
_MAY_CHANGE = {"data", "output_dir", "report_split", "detector", "use_cpu", "threads", "mixed_precision"}


def run_baseline(settings: BaselineSettings) -> Report:
    """Run a baseline and return its report. A second call reuses the fine-tuned model and each finished batch."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("A baseline runs in one process. Launch it with --num_processes 1.")
    device = choose_device(settings.use_cpu)
    precision = resolve_precision(settings.mixed_precision, device)
    settings = settings.model_copy(update={"mixed_precision": precision})
    refuse_sharding_launcher()
    set_threads(settings.threads)
    tune_allocator()
    job = JobFolder(Path(settings.output_dir), "baseline", BASELINE_RECORD)
    with job.locked():
        return _run(job, settings, device)


def _run(job: JobFolder, settings: BaselineSettings, device: torch.device) -> Report:
    folder, split, precision = job.path, settings.report_split, settings.mixed_precision
    before = job.existing_record("settings").get("settings", {})
    splits = _load_splits(settings, before.get("data"), device)
    report_columns(settings.report_by, splits[split])
    refuse_unknown_rewards(settings.reward_options, option_names(judge=settings.judge))
    check_judge(settings.judge, [], options=settings.reward_options)
    detector = load_detector(settings.detector, device, precision) if settings.detector else None

    is_trained = _is_fine_tuned(settings)
    if empty := [name for name in (split, *(["train"] if is_trained else [])) if not len(splits[name])]:
        raise UserError(f"{settings.data} has no {empty[0]} row.")
    record = _record(settings, splits, before)
    provenance = Provenance(ExampleHashes.of(splits.train if is_trained else ()))
    scored = ScoredRows(splits[split], split, splits.train).without(provenance)
    if not scored.rows:
        raise UserError(f"No {split} row is left to score ({scored.left_out.reasons}). Choose another --output_dir.")
    progress = folder / f"comments-{split}.json"
    files = [progress, *(folder / name for name in _FILES)]
    inputs = named_inputs(settings.model_dump()) + images_of(splits)
    results = {path.name for path in folder.glob("[!.]*")} - {BASELINE_RECORD, CHECKPOINTS}
    if results or last_checkpoint(folder / CHECKPOINTS):
        job.refuse_changes(differences(before, {name: record[name] for name in before}, prefix="--").values())
    check_outputs(files, [folder / "model", folder / CHECKPOINTS], inputs=inputs)
    baseline = _load_or_fine_tune(job, settings, record, splits, device)
    by_id = _generate(baseline, list(splits[split]), progress)
    texts = [by_id[row["id"]] for row in scored.rows]

    metadata = Metadata(
        policy=f"{public_name(settings.model)}, {'fine-tuned' if is_trained else 'prompted'} as a baseline",
        decoding=DecodingUsed(method=settings.decoding, k=1, temperature=settings.temperature, top_k=settings.top_k),
        training=settings.model_dump(include=SCHEDULE) if is_trained else None,
        max_prompt_length=settings.max_prompt_length,
        synthetic=settings.data is None,
    )
    predictions = Predictions(scored, {"model": texts}, detector=detector, metadata=metadata)
    return write_report(predictions, settings, folder, settings.seed, device, precision)


def _load_splits(settings: BaselineSettings, recorded: str | None, device: torch.device) -> Splits:
    source = settings.data or demo_folder() / "posts.jsonl"
    rows = read_examples(source, REQUIRED, columns=column_map(settings.columns), skip_bad_rows=settings.skip_bad_rows)
    extractors = run_extractors(settings, settings.prompt_parts, rows)
    splits = by_split(fill_context(rows, extractors, device, task=load_task()), settings.seed)
    return resumed_run_splits(splits, recorded, settings, extractors, device)


def _is_fine_tuned(settings: BaselineSettings) -> bool:
    return issubclass(_KINDS[settings.kind], baseline_models.FineTuned)


def _record(settings: BaselineSettings, splits: Splits, before: Mapping[str, Any]) -> dict[str, Any]:
    """What must be unchanged for the baseline to resume."""
    record = settings.model_dump(exclude={*_MAY_CHANGE, *ReportSettings.model_fields})
    record["data"] = fingerprint_splits(splits)
    # A fine-tuned model needs its base no more, which may then be gone.
    weights = fingerprint_of_model(settings.model)
    return record | {_WEIGHTS: digest(weights) if weights else before.get(_WEIGHTS)}


def _load_or_fine_tune(
    job: JobFolder, settings: BaselineSettings, record: Mapping[str, Any], splits: Splits, device: torch.device
) -> BaselineModel:
    """Get the model ready to generate. The `record` is written only once the model has loaded and the rows fit."""
    folder, saved, is_trained = job.path, job.path / "model", _is_fine_tuned(settings)
    trains = is_trained and not saved.exists()
    if is_trained and saved.exists() and (problem := model_damage(saved)):
        logger.warning("%s, so the model is fine-tuned again.", problem)
        trains = True
    resumed = last_intact(folder / CHECKPOINTS) if trains else None
    set_seed(settings.seed)
    baseline = _KINDS[settings.kind](settings, str(saved if is_trained and not trains else resumed or settings.model))
    if trains:
        baseline.check_room(list(splits["train"]))
    job.write_record(settings=record)
    if trains:
        for stale in folder.glob("comments-*.json"):
            stale.unlink()
        fine_tune(baseline, list(splits["train"]), saved, resumed, device)
    baseline.model.to(device).eval()
    return baseline


def _generate(baseline: BaselineModel, rows: Sequence[Row], progress: Path) -> dict[str, str]:
    """Generate each row's completion, by id. Rows of like length share a batch, and each batch has its own seed."""
    settings, size = baseline.settings, baseline.batch_size
    completions: dict[str, str] = {}
    try:
        completions = read_json(progress) if progress.exists() else {}
    except DamagedFile:
        logger.warning("%s is damaged, so its completions are generated again.", progress)
    ordered = sorted(rows, key=lambda row: len(baseline.prompt_tokens(row)))
    for start in tqdm(range(len(completions), len(rows), size), desc="Generating", delay=5, leave=False):
        batch = ordered[start : start + size]
        torch.manual_seed(derive_seed(settings.seed, start))
        with autocast(baseline.model.device, settings.mixed_precision):
            completions.update(zip((row["id"] for row in batch), baseline(batch), strict=True))
        write_json(progress, completions)
    return completions
