"""From a model or prediction files to `report.json` and `report.html`."""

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
from visp_trl.evaluation.columns import having
from visp_trl.evaluation.scorers import Scorers
from visp_trl.generation.selection import filter_toxic
from visp_trl.jobs.folder import JobFolder
from visp_trl.reports.figures import evaluate_systems
from visp_trl.reports.independence import dependent_metrics
from visp_trl.reports.page import gallery_entries, render_page
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import REPORT_JSON, REPORT_PAGE, Report, StageEffect, Withheld
from visp_trl.reports.scored_rows import LEFT_OUT, NOT_DRAWN, PREDICTIONS
from visp_trl.reports.screening import Screen, write_shown
from visp_trl.reports.verdict import verdict
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.settings.schema import ReportSettings
from visp_trl.storage import STAMP, remove, write_json, write_text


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
) -> Report:
    """`posts[split]` are the scored posts."""
    rows, training = list(posts[split]), [] if split in ("train", "all") else list(posts["train"])
    subject, rows = _drawn(subject, rows, settings.report_posts, seed)
    # Files of predictions do not name their task, and the paper's is the one with a target and a comment.
    like_the_papers = bool((having(rows, "target") & having(rows, "text")).all())
    sarcasm = subject.detector is not None or (like_the_papers if subject.sarcasm is None else subject.sarcasm)
    dependent = dependent_metrics(settings, subject.learnt.reward_models, subject.detector)
    # A detector that only measures has no say in which posts are scored, but is not asked about those it knows.
    by_detector = subject.detector.training_record() if subject.detector and "dip" not in dependent else Provenance()
    unasked = set(without_learnt(rows, by_detector, split)[1].ids)
    written = next(iter(subject.systems.values()))
    scorers = Scorers(rows, training, settings, subject.detector, device, precision, sarcasm=sarcasm, written=written)
    scores, measured = evaluate_systems(
        subject.systems,
        rows,
        training,
        scorers,
        seed,
        trained_on=known(rows, subject.learnt.trained),
        known_to_detector=[row["id"] in unasked for row in rows],
        sarcasm=sarcasm,
    )
    report = Report(
        **STAMP,
        **dict(scores),
        **subject.metadata.model_dump(exclude_unset=True),
        split=split,
        seed=seed,
        sarcasm=sarcasm,
        left_out=subject.left_out,
        drawn_from=len(rows) + len(subject.undrawn) if subject.undrawn else None,
        described=sum(_is_description(row["image"]) for row in rows),
        not_independent={metric: why for metric, why in dependent.items() if metric in scores.metrics},
        unchecked=sorted(subject.learnt.unchecked | by_detector.unchecked),
    )
    if report.algorithm and len(report.single_samples) == 2:
        before, after = (f"one sample {when}" for when in report.single_samples)
        report.second_stage = StageEffect(name=report.algorithm, differences=measured.differences(after, before))
    report.verdict = verdict(report)
    shown, screen = filter_toxic(subject.toxicity_filter, subject.ranked), Screen(subject.toxicity_filter)
    gallery = list(gallery_entries(report, rows, subject.systems, shown, screen))
    if report.examples:
        report.examples = [{label: screen(text) for label, text in example.items()} for example in report.examples]
    if subject.toxicity_filter:
        report.withheld = Withheld(
            comments=sum(candidates.withheld for candidates in shown),
            written=sum(candidates.generated for candidates in shown),
            quotes=screen.count,
        )
    page = render_page(report, measured, gallery, metrics_file)
    with JobFolder(folder, "report").writing_results(
        [REPORT_JSON, REPORT_PAGE, *([PREDICTIONS, LEFT_OUT] if report.policy else [])]
    ):
        if report.policy:
            write_shown(folder / PREDICTIONS, rows, shown, subject.toxicity_filter is not None)
            remove(folder / LEFT_OUT)
            if report.left_out.posts or subject.undrawn:
                left_out = report.left_out.model_dump(exclude_unset=True)
                write_json(folder / LEFT_OUT, left_out | {NOT_DRAWN: subject.undrawn})
        write_text(folder / REPORT_PAGE, page)
        report.save(folder)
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
