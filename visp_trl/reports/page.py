"""The report's page, with its gallery and plots: one HTML file that needs no network and runs no script."""

import base64
import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from visp_trl.data.images import DESCRIPTION, jpeg_thumbnail
from visp_trl.data.messages import is_chat, text_of
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row, images_of
from visp_trl.data.tables.cells import as_text
from visp_trl.evaluation.glossary import task_metrics
from visp_trl.generation.selection import Candidate, Candidates
from visp_trl.reports.figures import Measurements
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import REFERENCES, SHUFFLED, Report
from visp_trl.reports.screening import Screen, best_shown
from visp_trl.reports.summary import caveats, column_tables, headline_table, merged, shown_warnings, synthetic_warning
from visp_trl.reports.verdict import number, outcome_of

_GALLERY_SIZE = 24
_THUMBNAIL_SIDE = 448
_CURVES = {
    ("reward", "loss"): "Loss",
    ("sft", "loss"): "Loss",
    ("ppo", "reward"): "Reward",
    ("ppo", "loss"): "Loss",
    ("ppo", "kl"): "KL from the reference (nats)",
    ("ppo", "entropy"): "Entropy (nats)",
    ("ppo", "distinct_2"): "Variety of word pairs",
}


class GalleryEntry(NamedTuple):
    """One example, as the page shows it."""

    id: str
    images: list[bytes | str]
    """Each as a JPEG file, or as the description that stands in for it."""
    prompt: list[tuple[str, str]]
    """Its turns or its fields, each with a label."""
    answer: dict[str, str]
    """The held-out cells that a reward checks, by column."""
    completion: str
    rewards: dict[str, float]
    """What the completion earned, by the reward's name."""
    others: dict[str, str]
    """The reference completion and those of the other systems, by label. Equal ones share an entry."""
    candidates: list[tuple[Candidate, int]]
    """The distinct ones, each with how often it was generated."""
    withheld: int


class Plot(NamedTuple):
    """One plot as a PNG file. They are separate images, so that they stack on a narrow screen."""

    description: str
    png: bytes


def render_page(report: Report, measured: Measurements, gallery: Sequence[GalleryEntry], log: Path | None) -> str:
    """The HTML of `report.html`. It has training curves if `log`, a run's `metrics.jsonl`, exists."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("visp_trl.reports", "."), autoescape=True)
    environment.filters |= {"number": number, "base64": lambda data: base64.b64encode(data).decode()}
    return environment.get_template("report.html.jinja").render(
        report=report,
        warnings=shown_warnings(report),
        synthetic_warning=synthetic_warning(report),
        caveats=caveats(report),
        headline_table=headline_table(report),
        column_tables=list(column_tables(report)),
        validation_losses=_validation_losses(report),
        outcome_of=outcome_of,
        distributions=list(_distributions(report, measured)),
        curves=list(_curves(report, log)) if log and log.exists() else [],
        gallery=gallery,
    )


def gallery_entries(
    report: Report, predictions: Predictions, measured: Measurements, shown: Sequence[Candidates], screen: Screen
) -> Iterator[GalleryEntry]:
    """The first examples, or the worst by the rewards that the report opens with.

    `shown` has a model's candidates, already filtered, and other texts pass the `screen`.
    """
    rows, terms, of_subject = predictions.scored.rows, report.terms, measured.by_system[report.subject]
    rewards = {
        terms[key]: np.where(of_subject[key].covered, of_subject[key].statistics[:, 0], np.nan)
        for key in (report.answers.metrics if report.answers else ())
        if key in of_subject
    }
    order = np.lexsort([np.arange(len(rows)), *(scores * term.better for term, scores in reversed(rewards.items()))])
    for index in order[:_GALLERY_SIZE]:
        row, candidates = rows[index], shown[index] if report.policy else Candidates()
        completion = best_shown(candidates) if report.policy else screen(predictions.systems[report.subject][index])
        others = {"reference": row["text"]} if row.get("text") and not predictions.answer_columns else {}
        for name in report.compared:
            if name in predictions.systems and name != report.subject:
                others["with another image" if name == SHUFFLED else name] = predictions.systems[name][index]
        counts = Counter(candidate.text for candidate in candidates)
        yield GalleryEntry(
            id=row["id"],
            images=[screen(description_in(path)) or jpeg_thumbnail(path, _THUMBNAIL_SIDE) for path in images_of(row)],
            prompt=[(label, screen(text)) for label, text in _prompt(row, report, predictions) if text],
            answer={name: screen(as_text(row.get(name))) for name in predictions.answer_columns},
            completion=completion,
            rewards={term.name: scores[index] for term, scores in rewards.items() if not np.isnan(scores[index])},
            others=merged({label: screen(text) for label, text in others.items()}),
            candidates=[
                (candidate, counts.pop(candidate.text)) for candidate in candidates if candidate.text in counts
            ],
            withheld=candidates.withheld,
        )


def description_in(path: str) -> str:
    """The description that an image file stands for, or "" if it is a real image."""
    with suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return str(image.info.get(DESCRIPTION, ""))
    return ""


def _prompt(row: Row, report: Report, predictions: Predictions) -> list[tuple[str, str]]:
    """The whole prompt where rewards score the example or it has its own, and else the fields that fill it."""
    if predictions.rewards and (prompt := predictions.rewards.prompt_of(row)):
        row = row | {"prompt": prompt}
    if is_chat(row):
        return [(turn["role"], text_of([turn])) for turn in row["prompt"]]
    fields = ["prompt"] if row.get("prompt") else ["target", *template_fields(report.prompt_template or "")]
    return [(name, as_text(row.get(name))) for name in dict.fromkeys(fields)]


def _stage_title(report: Report, stage: str) -> str:
    titles = {"reward": report.task.reward_stage_title, "sft": "Supervised fine-tuning"}
    return titles.get(stage) or report.algorithm or "RL stage"


def _validation_losses(report: Report) -> dict[str, float]:
    """The loss on the validation split at the end of each stage that has one, by the stage's title."""
    losses = {stage: (result.get("validation") or {}).get("loss") for stage, result in report.stages.items()}
    return {_stage_title(report, stage): loss for stage, loss in losses.items() if loss is not None}


def _distributions(report: Report, measured: Measurements) -> Iterator[Plot]:
    """Histograms of the completions' scores beside the references', as in the paper's Figure 4."""
    sides = {report.subject: measured.by_system[report.subject], REFERENCES: measured.by_system.get(REFERENCES, {})}
    for metric in ("judge", *task_metrics(report.task), "incongruity"):
        if metric in sides[report.subject]:
            name = report.terms[metric].name
            by_side = {side: sides[side][metric] for side in sides if metric in sides[side]}
            scores = [stats.statistics[stats.covered, 0] for stats in by_side.values()]
            figure, axes = new_figure(name, "Examples")
            axes.hist(scores, bins=12, label=[REFERENCES if side == REFERENCES else "generated" for side in by_side])
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            axes.xaxis.set_major_locator(MaxNLocator(4))
            figure.legend(loc="outside upper center", ncols=2, frameon=False)
            yield Plot(f"Examples by {name}", as_png(figure))


def _curves(report: Report, log: Path) -> Iterator[Plot]:
    lines = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]
    for (stage, key), label in _CURVES.items():
        of_stage = [line for line in lines if line["stage"] == stage]
        training, validation = (
            {line["step"]: line[name] for line in of_stage if line.get(name) is not None}
            for name in (key, f"eval_{key}")
        )
        if training:
            title = _stage_title(report, stage)
            figure, axes = new_figure("Optimizer step", label)
            axes.plot(list(training), list(training.values()), marker=".", label="training")
            if validation:
                axes.plot(list(validation), list(validation.values()), marker="o", label="validation")
                axes.legend(frameon=False)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            axes.set_title(title)
            yield Plot(f"{title}: {label}{' in training and validation' * bool(validation)}, by step", as_png(figure))


def new_figure(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    """An empty plot, of the size that a page's grid takes."""
    figure = Figure(figsize=(3.8, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False)
    return figure, axes


def as_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return buffer.getvalue()
