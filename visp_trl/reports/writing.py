"""Score predictions, and write `report.json` and `report.html`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from visp_trl.data.images import DESCRIPTION
from visp_trl.data.leaks.left_out import drawn, known, undrawn_ids, without_learnt
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.data.task import DEFAULT_TASK, Task
from visp_trl.evaluation.glossary import DETECTOR
from visp_trl.evaluation.scorers import Scorers
from visp_trl.generation.selection import filter_toxic
from visp_trl.jobs.folder import JobFolder
from visp_trl.reports.figures import Measurements, evaluate_systems
from visp_trl.reports.independence import dependent_metrics
from visp_trl.reports.page import gallery_entries, render_page
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import REPORT_JSON, REPORT_PAGE, Report, StageEffect, Withheld
from visp_trl.reports.scored_rows import LEFT_OUT, NOT_DRAWN, PREDICTIONS
from visp_trl.reports.screening import Screen, write_shown
from visp_trl.reports.verdict import verdict
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import STAMP, remove, write_json, write_text


def write_report(
    predictions: Predictions,
    splits: Mapping[str, Sequence[Row]],
    split: str,
    settings: ReportSettings,
    folder: Path,
    *,
    seed: int,
    device: torch.device,
    precision: str,
    metrics_file: Path | None = None,
) -> Report:
    """Score the predictions, and write the report. A model's completions are written beside it.

    Args:
        predictions: The systems' completions for `splits[split]`.
        splits: The examples, by split. Those of "train" give baselines, and show what was copied.
        split: The one that is scored, or "all".
        settings: Which metrics to compute, and on how many examples.
        folder: Gets the files. The caller holds its lock.
        seed: Of the draw of examples and of the bootstrap.
        device: Where the metrics' models run.
        precision: "no", "bf16" or "fp16".
        metrics_file: A run's `metrics.jsonl`, for the training curves.

    Returns:
        What `report.json` now holds.
    """
    rows, training = list(splits[split]), [] if split in ("train", "all") else list(splits["train"])
    predictions, rows = _drawn(predictions, rows, settings.report_posts, seed)
    task = predictions.task(rows)
    detector = predictions.detector if DETECTOR in task.terms else None
    dependent = dependent_metrics(settings, predictions.provenance.reward_models, detector)
    # A detector that is only a metric has no say in which rows are scored, but is not asked about those it knows.
    by_detector = detector.training_record() if detector and DETECTOR not in dependent else Provenance()
    known_to_detector = set(without_learnt(rows, by_detector, split)[1].ids)
    completions = next(iter(predictions.systems.values()))
    scorers = Scorers(rows, training, settings, detector, device, precision, task=task, completions=completions)
    scores, measured = evaluate_systems(
        predictions.systems,
        rows,
        training,
        scorers,
        seed,
        trained_on=known(rows, predictions.provenance.trained),
        known_to_detector=[row["id"] in known_to_detector for row in rows],
    )
    report = Report(
        **STAMP,
        **dict(scores),
        **predictions.metadata.model_dump(exclude_unset=True),
        split=split,
        seed=seed,
        sarcasm=task.name == DEFAULT_TASK,
        left_out=predictions.left_out,
        drawn_from=len(rows) + len(predictions.undrawn) if predictions.undrawn else None,
        described=sum(_is_description(row["image"]) for row in rows),
        not_independent={metric: why for metric, why in dependent.items() if metric in scores.metrics},
        unchecked=sorted(predictions.provenance.unchecked | by_detector.unchecked),
    )
    if task.name not in (DEFAULT_TASK, Task.name):
        report.task_name = task.name
    if report.algorithm and len(report.single_samples) == 2:
        before, after = (f"one sample {when}" for when in report.single_samples)
        report.second_stage = StageEffect(name=report.algorithm, differences=measured.differences(after, before))
    report.verdict = verdict(report)
    _write_files(report, measured, predictions, rows, folder, metrics_file)
    return report


def _write_files(
    report: Report,
    measured: Measurements,
    predictions: Predictions,
    rows: Sequence[Row],
    folder: Path,
    log: Path | None,
) -> None:
    """All that is quoted passes the toxicity filter first, and the report gets the counts."""
    shown, screen = filter_toxic(predictions.toxicity_filter, predictions.ranked), Screen(predictions.toxicity_filter)
    gallery = list(gallery_entries(report, rows, predictions.systems, shown, screen))
    if report.examples:
        report.examples = [{label: screen(text) for label, text in example.items()} for example in report.examples]
    if predictions.toxicity_filter:
        report.withheld = Withheld(
            comments=sum(candidates.withheld for candidates in shown),
            written=sum(candidates.generated for candidates in shown),
            quotes=screen.count,
        )
    page = render_page(report, measured, gallery, log)
    with JobFolder(folder, "report").writing_results(
        [REPORT_JSON, REPORT_PAGE, *([PREDICTIONS, LEFT_OUT] if report.policy else [])]
    ):
        if report.policy:
            write_shown(folder / PREDICTIONS, rows, shown, predictions.toxicity_filter is not None)
            remove(folder / LEFT_OUT)
            if report.left_out.posts or predictions.undrawn:
                left_out = report.left_out.model_dump(exclude_unset=True)
                write_json(folder / LEFT_OUT, left_out | {NOT_DRAWN: predictions.undrawn})
        write_text(folder / REPORT_PAGE, page)
        report.save(folder)


def _is_description(path: str) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return DESCRIPTION in image.info
    return False


def _drawn(predictions: Predictions, rows: list[Row], count: int | None, seed: int) -> tuple[Predictions, list[Row]]:
    """Keep `count` rows, where there are completions for more."""
    kept = drawn(rows, count, seed)
    undrawn = undrawn_ids(rows, kept)
    is_kept = np.isin([row["id"] for row in rows], undrawn, invert=True)
    systems = {name: list(compress(texts, is_kept)) for name, texts in predictions.systems.items()}
    ranked = list(compress(predictions.ranked, is_kept))
    return replace(predictions, systems=systems, ranked=ranked, undrawn=predictions.undrawn + undrawn), kept
