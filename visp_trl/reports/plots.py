"""A report's plots. Each is a picture of its own, so that they stack on a narrow screen."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from visp_trl.reports.figures import REFERENCES, Evaluation
from visp_trl.reports.glossary import glossary

_STAGES = {"reward": "DIP", "sft": "Supervised fine-tuning"}
_CURVES = {
    ("reward", "loss"): "Loss",
    ("sft", "loss"): "Loss",
    ("ppo", "reward"): "Training reward",
    ("ppo", "loss"): "Loss",
    ("ppo", "kl"): "KL from the reference (nats)",
    ("ppo", "entropy"): "Entropy (nats)",
    ("ppo", "distinct_2"): "Variety of word pairs",
}


class Plot(NamedTuple):
    description: str
    png: bytes


def distributions(evaluation: Evaluation) -> Iterator[Plot]:
    """The paper's Figure 4, and the same for the judge."""
    report = evaluation.report
    sides = {"written": evaluation.measures[report["subject"]], REFERENCES: evaluation.measures.get(REFERENCES, {})}
    for key in ("judge", "dip", "incongruity"):
        if key in sides["written"]:
            name = glossary(report["sarcasm"])[key].name
            scores = {side: own[key].statistics[own[key].covered, 0] for side, own in sides.items() if key in own}
            axes = _axes(name, "Posts")
            axes.hist(list(scores.values()), bins=12, label=list(scores))
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            axes.xaxis.set_major_locator(MaxNLocator(4))
            axes.figure.legend(loc="outside upper center", ncols=2, frameon=False)
            yield _plot(axes, f"Posts by {name}")


def curves(log: Path, algorithm: str | None) -> Iterator[Plot]:
    lines = [json.loads(line) for line in log.read_bytes().split(b"\n")[:-1]]
    for (stage, key), label in _CURVES.items():
        points = [(line["step"], line[key]) for line in lines if line["stage"] == stage and line.get(key) is not None]
        if points:
            title, axes = _STAGES.get(stage) or algorithm or "Second stage", _axes("Optimizer step", label)
            axes.plot(*zip(*points, strict=True), marker=".")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            axes.set_title(title)
            yield _plot(axes, f"{title}: {label}, by step")


def _axes(across: str, up: str) -> Any:
    axes = Figure(figsize=(3.8, 2.8), layout="constrained").add_subplot(xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.ticklabel_format(useOffset=False)
    return axes


def _plot(axes: Any, description: str) -> Plot:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png", dpi=160)
    return Plot(description, buffer.getvalue())
