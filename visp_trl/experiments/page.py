"""Write a comparison's files. Its page has the tables and each case's training curves, and runs no script."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.ticker import MaxNLocator

from visp_trl.experiments import tables
from visp_trl.experiments.comparison import Comparison, Outputs, RunOutput, by_part
from visp_trl.jobs.folder import JobFolder
from visp_trl.reports.page import Plot, as_png, new_figure
from visp_trl.storage import write_text

RECORD, PAGE = "ablations.json", "ablations.html"
_TABLES = {"ablations.csv": tables.as_csv, "ablations.md": tables.as_markdown, "ablations.tex": tables.as_latex}
FILES = (*_TABLES, PAGE, RECORD)

_STAGES = {"sft": "SFT", "ppo": "RL stage"}
_CURVES = ("loss", "reward", "kl", "entropy", "distinct_2")
_COLOURS = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2))]


class Curves(NamedTuple):
    """The plots of one part. The page draws the legend, so a name in any script stays text."""

    colours: dict[str, str]
    plots: list[Plot]


def comparison_folder(path: Path, kind: str) -> JobFolder:
    """Return the folder of a comparison as a job's."""
    return JobFolder(path, kind, RECORD, end_mark=RECORD)


def write_comparison(comparison: Comparison, outputs: Outputs, job: JobFolder) -> None:
    """Write the three tables, the page and the record into the job's locked folder."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("visp_trl.experiments", "."), autoescape=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.get_template("page.html.jinja").render(
        comparison=comparison,
        means=tables.mean_lines(comparison),
        differences=tables.difference_lines(comparison),
        notes=tables.notes(comparison),
        curves={part: _curves(cases) for part, cases in by_part(outputs).items()},
    )
    with job.writing_results(FILES):
        for name, render in _TABLES.items():
            write_text(job.path / name, render(comparison))
        write_text(job.path / PAGE, page)
        job.write_record(**comparison.model_dump(exclude_unset=True))


def summary(comparison: Comparison, folder: Path) -> str:
    """What a command prints: the table of means, its notes, and where the files are."""
    table = tables.markdown_table(comparison, tables.mean_lines(comparison))
    where = f"The tables are {folder / 'ablations'}.csv, .md and .tex, and the curves are in {folder / PAGE}."
    return "\n".join([table, "", *tables.notes(comparison), "", where])


def _curves(cases: Mapping[str, Mapping[int, RunOutput]]) -> Curves:
    colours = dict(zip(cases, _COLOURS * len(cases), strict=False))
    logs = pd.DataFrame(
        line | {"case": name, "seed": seed}
        for name, by_seed in cases.items()
        for seed, run in by_seed.items()
        for line in _logged(run.logs)
    )
    return Curves(colours, list(_plots(logs, colours)) if len(logs) else [])


def _logged(logs: Sequence[Path]) -> list[dict[str, object]]:
    return [json.loads(line) for log in logs if log.exists() for line in log.read_bytes().split(b"\n")[:-1]]


def _plots(logs: pd.DataFrame, colours: Mapping[str, str]) -> Iterator[Plot]:
    """For each logged figure, a thin line for each run and a thick one for each case's mean."""
    terms = [key for key in logs if "/" in key and not key.startswith("eval_")]  # rewards, losses and their figures
    keys = [*(key for key in _CURVES if key in logs), *sorted(terms)]
    for stage, title in _STAGES.items():
        for key in keys:
            if len(points := logs[(logs["stage"] == stage) & logs[key].notna()]):
                figure, axes = new_figure("Optimizer step", "")
                for name, runs in points.groupby("case", sort=False):
                    by_seed = runs.pivot_table(key, index="step", columns="seed").astype(float)
                    axes.plot(by_seed, color=colours[str(name)], linewidth=0.6, alpha=0.4)
                    axes.plot(by_seed.mean(axis=1), color=colours[str(name)], marker=".")
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
                yield Plot(f"{title}: {key}", as_png(figure))
