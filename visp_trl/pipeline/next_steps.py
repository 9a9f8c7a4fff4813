"""The lines that end a run: where its results are, and a command that tries its model."""

import shlex
from importlib.resources import files
from pathlib import Path

from visp_trl.context.specs import check_usable, shareable
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import as_text
from visp_trl.data.task import brings_rows
from visp_trl.errors import UserError
from visp_trl.pipeline.inputs import Inputs
from visp_trl.scoring.inference import known_columns
from visp_trl.scoring.ranker import saved_rewards


def next_steps(folder: Path, inputs: Inputs) -> str:
    """Return the lines that end a run: where its results are, and a command that tries its model."""
    places = {"Model": folder / "model", "Report": folder / "report.html"}
    lines = [f"{name + ':':<8}{path}" for name, path in places.items() if path.exists()]
    return "\n".join(["", *lines, f"{'Next:':<8}{shlex.join(_generate_command(folder / 'model', inputs))}"])


def _generate_command(model: Path, inputs: Inputs) -> list[str]:
    """Build a `visp generate` command for one of the run's own images, a held-out one if there is any."""
    settings, processor = inputs.settings, inputs.processor
    row = next(split[0] for name in ("test", "validation", "train") if len(split := inputs.posts[name]))
    if settings.data is None and brings_rows(settings):  # it has only descriptions
        row = row | {"image": str(files("sklearn.datasets.images") / "china.jpg"), "target": None}
    words = ["visp", "generate", "--model", str(model), "--image", row["image"]]
    if row.get("target") and "target" in known_columns(processor):
        words += _flag("--target", row["target"])
    for name in processor.prompt_columns:
        words += _flag("--field", f"{name}={_joined(row[name])}") if name != "target" and name in row else []
    for part, spec in processor.extractors.items():
        words += _part_flags(part, getattr(settings, f"{part}_extractor") or spec, row)
    return words + _ranker_flags(model, inputs)


def _part_flags(part: str, spec: str, row: Row) -> list[str]:
    """Name an extractor's unsaved weights; or give the table's cell, if no extractor could read the image."""
    try:
        check_usable(part, spec)
    except UserError:
        cell = row[part]
        is_names = part == "objects" and isinstance(cell, list) and all(isinstance(name, str) for name in cell)
        return ["--objects", *cell] if is_names else _flag(f"--{part}", as_text(cell))
    return [] if shareable(spec) == spec else [f"--{part}_extractor", spec]


def _ranker_flags(model: Path, inputs: Inputs) -> list[str]:
    """Name the ranker's plug-ins again. A ranker that may need a secret is passed over."""
    decoding = inputs.processor.decoding
    plugins = [spec.source for spec in inputs.ranker if spec.plugin]
    if any(entry.withheld for entry in saved_rewards(model)):
        return ["--k", "1"] if decoding.method == "sample" and decoding.k > 1 else []
    return ["--reward", *plugins] if plugins and decoding.method != "greedy" and decoding.k > 1 else []


def _flag(name: str, value: str) -> list[str]:
    value = "".join(letter if letter.isprintable() else " " for letter in value)
    return [f"{name}={value}"] if value.startswith("-") else [name, value]


def _joined(cell: object) -> str:
    return ", ".join(map(str, cell)) if isinstance(cell, list) else str(cell)
