"""From a model or prediction files to `report.json` and `report.html`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from visp_trl.data.images import DESCRIPTION
from visp_trl.data.leaks.left_out import drawn, known, undrawn_ids, without_learnt
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.data.rows import Row
from visp_trl.evaluation.columns import having
from visp_trl.evaluation.scorers import Scorers
from visp_trl.generation.selection import filter_toxic
from visp_trl.jobs.folder import JobFolder
from visp_trl.reports.figures import evaluate_systems
from visp_trl.reports.independence import dependent_metrics, learnt_by_detector
from visp_trl.reports.page import gallery_posts, render_page
from visp_trl.reports.predictions import Predictions as Predictions
from visp_trl.reports.predictions import detector_in as detector_in
from visp_trl.reports.scored_rows import LEFT_OUT, NOT_DRAWN, PREDICTIONS
from visp_trl.reports.screening import Screen, write_shown
from visp_trl.reports.verdict import verdict
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import remove, write_json, write_text


def load_detector(name: str, device: torch.device, precision: str) -> DIPReward:
    detector = DIPReward.from_pretrained(name, device, precision)
    detector.cache_images()
    return detector


def write_report(
    subject: Predictions,
    posts: Mapping[str, Sequence[Row]],
    split: str,
    settings: ReportSettings,
    folder: Path,
    *,
    seed: int,
    device: torch.device,
    precision: str,
    metrics_file: Path | None = None,
) -> dict[str, Any]:
    """`posts[split]` are the scored posts."""
    rows, training = list(posts[split]), [] if split in ("train", "all") else list(posts["train"])
    subject, rows = _drawn(subject, rows, settings.report_posts, seed)
    # Files of predictions do not name their task, and the paper's is the one with a target and a comment.
    like_the_papers = bool((having(rows, "target") & having(rows, "text")).all())
    sarcasm = subject.detector is not None or subject.facts.get("sarcasm", like_the_papers)
    dependent = dependent_metrics(settings, subject.learnt.reward_models, subject.detector)
    # A detector that only measures has no say in which posts are scored, but is not asked about those it knows.
    by_detector = learnt_by_detector(subject.detector) if subject.detector and "dip" not in dependent else Provenance()
    unasked = set(without_learnt(rows, by_detector, split)[1]["ids"])
    written = next(iter(subject.systems.values()))
    scorers = Scorers(rows, training, settings, subject.detector, device, precision, sarcasm=sarcasm, written=written)
    evaluation = evaluate_systems(
        subject.systems,
        rows,
        training,
        scorers,
        seed,
        learnt=known(rows, subject.learnt.trained),
        known_to_detector=[row["id"] in unasked for row in rows],
        sarcasm=sarcasm,
    )
    report = evaluation.report
    report["left_out"] = without_learnt([], Provenance(), split)[1]
    report["not_independent"] = {name: why for name, why in dependent.items() if name in report["metrics"]}
    report["unchecked"] = sorted(subject.learnt.unchecked | by_detector.unchecked)
    report["drawn_from"] = len(rows) + len(subject.undrawn) if subject.undrawn else None
    report.update(subject.facts, split=split, seed=seed, sarcasm=sarcasm)
    if len(samples := [f"one sample {name}" for name in report.get("single_samples", ())]) == 2:
        report["second_stage"] = {"name": report["algorithm"], "differences": evaluation.differences(*samples[::-1])}
    report["described"] = sum(_is_description(row["image"]) for row in rows)
    report["verdict"] = verdict(report)
    shown, screen = filter_toxic(subject.toxicity_filter, subject.ranked), Screen(subject.toxicity_filter)
    gallery = gallery_posts(report, rows, subject.systems, shown, screen)
    if "examples" in report:
        report["examples"] = [{name: screen(text) for name, text in example.items()} for example in report["examples"]]
    if subject.toxicity_filter:
        counts = {"comments": sum(post.withheld for post in shown), "written": sum(post.generated for post in shown)}
        report["withheld"] = counts | {"quotes": screen.count}
    page = render_page(evaluation, gallery, metrics_file)
    is_model = "model" in subject.systems and "policy" in subject.facts
    with JobFolder(folder, "report").writing_results(
        ["report.json", "report.html", *[PREDICTIONS, LEFT_OUT] * is_model]
    ):
        if is_model:
            write_shown(folder / PREDICTIONS, rows, shown, subject.toxicity_filter is not None)
            remove(folder / LEFT_OUT)
            if report["left_out"]["posts"] or subject.undrawn:
                write_json(folder / LEFT_OUT, report["left_out"] | {NOT_DRAWN: subject.undrawn})
        write_text(folder / "report.html", page)
        write_json(folder / "report.json", report)
    return report


def _is_description(path: str) -> bool:
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as picture:
        return DESCRIPTION in picture.info
    return False


def _drawn(subject: Predictions, rows: list[Row], count: int | None, seed: int) -> tuple[Predictions, list[Row]]:
    """For comments that were written on more posts than are to be scored."""
    kept = drawn(rows, count, seed)
    undrawn = undrawn_ids(rows, kept)
    is_kept = np.isin([row["id"] for row in rows], undrawn, invert=True)
    systems = {name: list(compress(texts, is_kept)) for name, texts in subject.systems.items()}
    ranked = list(compress(subject.ranked, is_kept))
    return replace(subject, systems=systems, ranked=ranked, undrawn=subject.undrawn + undrawn), kept
