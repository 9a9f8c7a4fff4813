"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from visp_trl.data.images import load_image
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row
from visp_trl.evaluation.baselines import FLOORS, fixed_sentence
from visp_trl.generation.selection import Candidates
from visp_trl.reports import plots
from visp_trl.reports.figures import Evaluation, all_values, caveats, headline, provenance, shown_warnings
from visp_trl.reports.glossary import glossary, number
from visp_trl.reports.screening import Screen, best_shown
from visp_trl.reports.verdict import SHUFFLED, way_of

_GALLERY_POSTS = 24
_THUMBNAIL = (448, 448)


def render_page(evaluation: Evaluation, gallery: Sequence[Mapping[str, Any]], metrics_file: Path | None) -> str:
    report = evaluation.report
    environment = jinja2.Environment(loader=jinja2.PackageLoader("visp_trl.reports", "."), autoescape=True)
    environment.filters |= {"number": number, "base64": lambda data: base64.b64encode(data).decode()}
    has_log = metrics_file is not None and metrics_file.exists()
    return environment.get_template("report.html.jinja").render(
        report=report,
        values=all_values(report),
        warnings=shown_warnings(report),
        headline=headline(report),
        provenance=provenance(report),
        caveats=caveats(report),
        terms=glossary(report["sarcasm"]),
        floors=FLOORS | {"fixed": f"{FLOORS['fixed']}, “{fixed_sentence(report['sarcasm'])}”"},
        way_of=way_of,
        distributions=list(plots.distributions(evaluation)),
        curves=list(plots.curves(metrics_file, report.get("algorithm"))) if metrics_file and has_log else [],
        gallery=gallery,
    )


def gallery_posts(
    report: Mapping[str, Any],
    rows: Sequence[Row],
    systems: Mapping[str, Sequence[str]],
    shown: Sequence[Candidates],
    screen: Screen,
) -> list[dict[str, Any]]:
    """`shown` has a model's candidates, without those that it withholds. All other texts pass the `screen`."""
    return [
        _post(report, row, {name: texts[index] for name, texts in systems.items()}, shown[index], screen)
        for index, row in enumerate(rows[:_GALLERY_POSTS])
    ]


def _post(
    report: Mapping[str, Any], row: Row, comments: Mapping[str, str], shown: Candidates, screen: Screen
) -> dict[str, Any]:
    subject, is_model = report["subject"], "policy" in report
    fields = dict.fromkeys(["target", *template_fields(report.get("prompt_template") or "")])
    others = [("reference", row["text"])] if row.get("text") else []
    others += [
        ("with another picture" if name == SHUFFLED else name, text)
        for name, text in comments.items()
        # Where one comment is written, the sample from after training is that comment.
        if name != subject and not (name.startswith("one sample after") and text == comments[subject])
    ]
    return {
        "id": row["id"],
        "jpeg": _thumbnail(row["image"]),
        "asked": {name: screen(str(row[name])) for name in fields if row.get(name) not in (None, "", [])},
        "comment": best_shown(shown) if is_model else screen(comments[subject]),
        "others": [(name, screen(text)) for name, text in others],
        "candidates": shown if is_model else [],
    }


def _thumbnail(path: str) -> bytes:
    image, buffer = load_image(path), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG")
    return buffer.getvalue()
