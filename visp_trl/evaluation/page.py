"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.evaluation.report import HEADLINE, REFERENCES, Evaluation, all_values, shown_warnings
from visp_trl.generation.selection import Candidate

_GALLERY_POSTS = 24
_THUMBNAIL = (256, 256)
_CURVES = [("reward", "loss"), ("sft", "loss"), *(("ppo", name) for name in ("reward", "kl", "entropy", "distinct_2"))]


def render_page(
    evaluation: Evaluation, rows: Sequence[Row], ranked: Sequence[Sequence[Candidate]], metrics_file: Path | None
) -> str:
    report = evaluation.report
    environment = jinja2.Environment(loader=jinja2.PackageLoader("visp_trl.evaluation", "."), autoescape=True)
    gallery = zip(rows[:_GALLERY_POSTS], ranked, strict=False)
    return environment.get_template("report.html.jinja").render(
        report=report,
        values=all_values(report),
        warnings=shown_warnings(report),
        headline=[name for name in HEADLINE if name in report["metrics"]],
        distributions=_distributions(evaluation),
        curves=_curves(metrics_file) if metrics_file and metrics_file.exists() else None,
        gallery=[{"row": row, "image": _thumbnail(row["image"]), "candidates": own} for row, own in gallery],
    )


def _thumbnail(path: str) -> str:
    image, buffer = load_image(path), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG")
    return _data_url("image/jpeg", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _panels(titles: Sequence[str]) -> tuple[Figure, list[Any]]:
    lines = -(-len(titles) // 3)
    figure = Figure(figsize=(10.5, 2.6 * lines), layout="constrained")
    return figure, [figure.add_subplot(lines, 3, index + 1, title=title) for index, title in enumerate(titles)]


def _picture(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return _data_url("image/png", buffer)


def _distributions(evaluation: Evaluation) -> str | None:
    """The paper's Figure 4, and the same for the judge."""
    written, references = evaluation.measures[evaluation.report["subject"]], evaluation.measures[REFERENCES]
    names = [name for name in ("dip", "incongruity", "judge") if name in written]
    if not names:
        return None
    figure, panels = _panels(names)
    for name, panel in zip(names, panels, strict=True):
        panel.hist(
            [one[name].statistics[:, 0] for one in (written, references)], bins=12, label=["written", "references"]
        )
    panels[0].set_ylabel("posts")
    panels[0].legend()
    return _picture(figure)


def _curves(path: Path) -> str | None:
    lines: list[Mapping[str, Any]] = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    series = {
        f"{stage}: {name}": points
        for stage, name in _CURVES
        if (points := [(line["step"], line[name]) for line in lines if line["stage"] == stage and name in line])
    }
    if not series:
        return None
    figure, panels = _panels(list(series))
    for points, panel in zip(series.values(), panels, strict=True):
        panel.plot(*zip(*points, strict=True), marker=".")
        panel.set_xlabel("step")
    return _picture(figure)
