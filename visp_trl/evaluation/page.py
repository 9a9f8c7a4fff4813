"""`report.html`: one file that needs no network and runs no script."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from visp_trl.data.images import load_image
from visp_trl.data.rows import Row
from visp_trl.data.templates import template_fields
from visp_trl.evaluation import plots
from visp_trl.evaluation.floors import FLOORS, fixed_sentence
from visp_trl.evaluation.glossary import glossary, number
from visp_trl.evaluation.report import Evaluation, all_values, caveats, headline, shown_warnings
from visp_trl.evaluation.verdict import SHUFFLED, way_of
from visp_trl.generation.selection import Candidate

_GALLERY_POSTS = 24
_THUMBNAIL = (448, 448)


def render_page(
    evaluation: Evaluation,
    rows: Sequence[Row],
    systems: Mapping[str, Sequence[str]],
    ranked: Sequence[Sequence[Candidate]],
    metrics_file: Path | None,
) -> str:
    report = evaluation.report
    environment = jinja2.Environment(loader=jinja2.PackageLoader("visp_trl.evaluation", "."), autoescape=True)
    environment.filters |= {"number": number, "base64": lambda data: base64.b64encode(data).decode()}
    has_log = metrics_file is not None and metrics_file.exists()
    return environment.get_template("report.html.jinja").render(
        report=report,
        values=all_values(report),
        warnings=shown_warnings(report),
        headline=headline(report),
        caveats=caveats(report),
        terms=glossary(report["sarcasm"]),
        floors=FLOORS | {"fixed": f"{FLOORS['fixed']}, “{fixed_sentence(report['sarcasm'])}”"},
        way_of=way_of,
        distributions=list(plots.distributions(evaluation)),
        curves=list(plots.curves(metrics_file, report.get("algorithm"))) if metrics_file and has_log else [],
        gallery=[_post(report, rows, systems, ranked, index) for index in range(min(len(rows), _GALLERY_POSTS))],
    )


def _post(
    report: Mapping[str, Any],
    rows: Sequence[Row],
    systems: Mapping[str, Sequence[str]],
    ranked: Sequence[Sequence[Candidate]],
    index: int,
) -> dict[str, Any]:
    row, subject = rows[index], report["subject"]
    fields = dict.fromkeys(["target", *template_fields(report.get("prompt_template") or "")])
    others = [
        ("with another picture" if name == SHUFFLED else name, texts[index])
        for name, texts in systems.items()
        # Where one comment is written, the sample from after training is that comment.
        if name != subject and not (name.startswith("one sample after") and texts[index] == systems[subject][index])
    ]
    return {
        "id": row["id"],
        "jpeg": _thumbnail(row["image"]),
        "asked": {name: row[name] for name in fields if row.get(name) not in (None, "", [])},
        "comment": systems[subject][index],
        "others": [("reference", row["text"]), *others] if row.get("text") else others,
        "candidates": ranked[index] if "policy" in report else [],
    }


def _thumbnail(path: str) -> bytes:
    image, buffer = load_image(path), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(buffer, "JPEG")
    return buffer.getvalue()
