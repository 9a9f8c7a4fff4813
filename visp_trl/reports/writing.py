"""Score predictions, and write `report.json` and `report.html`."""

from pathlib import Path

import torch

from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import images_of
from visp_trl.data.task import DEFAULT_TASK, Task
from visp_trl.evaluation.glossary import DETECTOR
from visp_trl.evaluation.scorers import Scorers
from visp_trl.generation.selection import filter_toxic
from visp_trl.jobs.folder import JobFolder
from visp_trl.reports.figures import Measurements, score_systems
from visp_trl.reports.independence import dependent_metrics
from visp_trl.reports.page import description_in, gallery_entries, render_page
from visp_trl.reports.prediction_files import write_predictions
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import REPORT_JSON, REPORT_PAGE, Report, StageEffect, Withheld
from visp_trl.reports.scored_rows import LEFT_OUT, NOT_DRAWN, PREDICTIONS
from visp_trl.reports.screening import Screen
from visp_trl.reports.verdict import verdict
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import STAMP, remove, write_json, write_text

REPORT_FILES = (REPORT_JSON, REPORT_PAGE)
MODEL_REPORT_FILES = (*REPORT_FILES, PREDICTIONS, LEFT_OUT)


def write_report(
    predictions: Predictions, settings: ReportSettings, folder: Path, seed: int, device: torch.device, precision: str
) -> Report:
    """Score the predictions, and write the report. A model's completions are written beside it.

    Args:
        predictions: The systems' completions, and the rows that they are for.
        settings: Which metrics to compute, and on how many examples.
        folder: Gets the files. The caller holds its lock.
        seed: Of the draw of examples and of the bootstrap.
        device: Where the metrics' models run.
        precision: "no", "bf16" or "fp16".

    Returns:
        What `report.json` now holds.
    """
    predictions = predictions.within(predictions.scored.drawn(settings.report_posts, seed))
    scored, rows, task = predictions.scored, predictions.scored.rows, predictions.task
    detector = predictions.detector if DETECTOR in task.terms else None
    dependent = dependent_metrics(settings, predictions.provenance.reward_models, detector)
    # A detector that is only a metric has no say in which rows are scored, but is not asked about those it knows.
    by_detector = detector.training_record() if detector and DETECTOR not in dependent else Provenance()
    known_to_detector = set(scored.without(by_detector).left_out.ids)
    completions = next(iter(predictions.systems.values()))
    scorers = Scorers(
        rows, scored.training, settings, detector, device, precision, task, completions, predictions.rewards
    )
    scores, measured = score_systems(predictions, scorers, seed, [row["id"] in known_to_detector for row in rows])
    report = Report(
        **STAMP,
        **scores.model_dump(exclude_unset=True),
        **predictions.metadata.model_dump(exclude_unset=True),
        split=scored.split,
        seed=seed,
        sarcasm=task.name == DEFAULT_TASK,
        left_out=scored.left_out,
        drawn_from=len(rows) + len(scored.undrawn) if scored.undrawn else None,
        described=sum(any(map(description_in, images_of(row))) for row in rows),
        not_independent={metric: why for metric, why in dependent.items() if metric in scores.metrics},
        unchecked=sorted(predictions.provenance.unchecked | by_detector.unchecked),
    )
    if task.name not in (DEFAULT_TASK, Task.name):
        report.task_name = task.name
    if report.algorithm and len(report.single_samples) == 2:
        before, after = (f"one sample {when}" for when in report.single_samples)
        report.second_stage = StageEffect(name=report.algorithm, differences=measured.differences(after, before))
    report.verdict = verdict(report)
    _write_files(report, measured, predictions, folder)
    return report


def _write_files(report: Report, measured: Measurements, predictions: Predictions, folder: Path) -> None:
    """Write the page, the JSON and a model's completions. The toxicity filter sees all that they quote."""
    shown, screen = filter_toxic(predictions.toxicity_filter, predictions.ranked), Screen(predictions.toxicity_filter)
    gallery = list(gallery_entries(report, predictions, measured, shown, screen))
    if copied := [name for name in ("commonest", "typical") if name in report.floors]:
        report.baseline_texts = {name: screen(measured.texts[name][0]) for name in copied}
    if report.examples:
        report.examples = [{label: screen(text) for label, text in example.items()} for example in report.examples]
    if predictions.toxicity_filter:
        report.withheld = Withheld(
            comments=sum(candidates.withheld for candidates in shown),
            written=sum(candidates.generated for candidates in shown),
            quotes=screen.count,
        )
    page = render_page(report, measured, gallery, predictions.training_log)
    with JobFolder(folder, "report").writing_results(MODEL_REPORT_FILES if report.policy else REPORT_FILES):
        if report.policy:
            write_predictions(folder / PREDICTIONS, predictions.scored.rows, shown)
            remove(folder / LEFT_OUT)
            if (undrawn := predictions.scored.undrawn) or report.left_out.posts:
                write_json(folder / LEFT_OUT, report.left_out.model_dump(exclude_unset=True) | {NOT_DRAWN: undrawn})
        write_text(folder / REPORT_PAGE, page)
        report.save(folder)
