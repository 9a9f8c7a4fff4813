"""The report's page, with its gallery and plots: one HTML file that needs no network and runs no script."""

import base64
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from visp_trl.data.images import jpeg_thumbnail
from visp_trl.data.prompt_templates import template_fields
from visp_trl.evaluation.glossary import task_metrics
from visp_trl.generation.selection import Candidate, Candidates
from visp_trl.reports.figures import Measurements
from visp_trl.reports.predictions import Predictions
from visp_trl.reports.report import REFERENCES, SHUFFLED, Report
from visp_trl.reports.screening import Screen, best_shown
from visp_trl.reports.summary import caveats, shown_warnings, synthetic_warning
from visp_trl.reports.verdict import number, outcome_of

_GALLERY_SIZE = 24
_THUMBNAIL_SIDE = 448
_CURVES = {
    ("reward", "loss"): "Loss",
    ("sft", "loss"): "Loss",
    ("ppo", "reward"): "Training reward",
    ("ppo", "loss"): "Loss",
    ("ppo", "kl"): "KL from the reference (nats)",
    ("ppo", "entropy"): "Entropy (nats)",
    ("ppo", "distinct_2"): "Variety of word pairs",
}


class GalleryEntry(NamedTuple):
    """One example, as the page shows it."""

    id: str
    jpeg: bytes
    prompt_fields: dict[str, str]
    completion: str
    others: list[tuple[str, str]]
    """The reference completion and those of the other systems, each with its label."""
    candidates: Sequence[Candidate]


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
        outcome_of=outcome_of,
        distributions=list(_distributions(report, measured)),
        curves=list(_curves(report, log)) if log and log.exists() else [],
        gallery=gallery,
    )


def gallery_entries(
    report: Report, predictions: Predictions, shown: Sequence[Candidates], screen: Screen
) -> Iterator[GalleryEntry]:
    """The first examples. `shown` has a model's candidates, already filtered, and other texts pass the `screen`."""
    fields = dict.fromkeys(["target", *template_fields(report.prompt_template or "")])
    for index, row in enumerate(predictions.scored.rows[:_GALLERY_SIZE]):
        completion = predictions.systems[report.subject][index]
        others = [("reference", row["text"])] if row.get("text") else []
        others += [
            ("with another picture" if name == SHUFFLED else name, texts[index])
            for name, texts in predictions.systems.items()
            # Where one candidate is generated, the sample from after training is that completion.
            if name != report.subject and not (name.startswith("one sample after") and texts[index] == completion)
        ]
        yield GalleryEntry(
            id=row["id"],
            jpeg=jpeg_thumbnail(row["image"], _THUMBNAIL_SIDE),
            prompt_fields={name: screen(str(row[name])) for name in fields if row.get(name) not in (None, "", [])},
            completion=best_shown(shown[index]) if report.policy else screen(completion),
            others=[(label, screen(text)) for label, text in others],
            candidates=shown[index] if report.policy else [],
        )


def _distributions(report: Report, measured: Measurements) -> Iterator[Plot]:
    """Histograms of the completions' scores beside the references', as in the paper's Figure 4."""
    sides = {"written": measured.by_system[report.subject], REFERENCES: measured.by_system.get(REFERENCES, {})}
    for metric in ("judge", *task_metrics(report.task), "incongruity"):
        if metric in sides["written"]:
            name = report.terms[metric].name
            by_side = {side: sides[side][metric] for side in sides if metric in sides[side]}
            scores = [stats.statistics[stats.covered, 0] for stats in by_side.values()]
            figure, axes = _figure(name, "Posts")
            axes.hist(scores, bins=12, label=list(by_side))
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            axes.xaxis.set_major_locator(MaxNLocator(4))
            figure.legend(loc="outside upper center", ncols=2, frameon=False)
            yield Plot(f"Posts by {name}", _png(figure))


def _curves(report: Report, log: Path) -> Iterator[Plot]:
    titles = {"reward": report.task.reward_stage_title, "sft": "Supervised fine-tuning", "ppo": report.algorithm}
    lines = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]
    for (stage, key), label in _CURVES.items():
        points = [(line["step"], line[key]) for line in lines if line["stage"] == stage and line.get(key) is not None]
        if points:
            title = titles[stage] or "Second stage"
            figure, axes = _figure("Optimizer step", label)
            axes.plot(*zip(*points, strict=True), marker=".")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            axes.set_title(title)
            yield Plot(f"{title}: {label}, by step", _png(figure))


def _figure(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(3.8, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False)
    return figure, axes


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=160)
    return buffer.getvalue()
