"""The lines that end a run: where its results are, and a command that tries its model."""

import shlex
from importlib.resources import files
from pathlib import Path

from visp_trl.context.specs import check_usable, shareable
from visp_trl.data.posts import COLUMNS, PAIR
from visp_trl.data.rows import Row
from visp_trl.data.splits import LINKED_BY
from visp_trl.errors import UserError
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.task import adds_scenes
from visp_trl.scoring.loading import parse_spec
from visp_trl.scoring.ranker import saved_rewards
from visp_trl.settings.schema import PARTS

_OUR_COLUMNS = {*COLUMNS, *PAIR, LINKED_BY, "source", "source_ids", *(f"{part}_extractor" for part in PARTS)}


def next_steps(folder: Path, inputs: Inputs) -> str:
    places = {"Model": folder / "model", "Report": folder / "report.html"}
    lines = [f"{name + ':':<8}{path}" for name, path in places.items() if path.exists()]
    return "\n".join(["", *lines, f"{'Next:':<8}{shlex.join(_generate_command(folder / 'model', inputs))}"])


def _generate_command(model: Path, inputs: Inputs) -> list[str]:
    """It writes about one of the run's own pictures, a held-out one if there is any."""
    settings, processor = inputs.settings, inputs.processor
    row = next(split[0] for name in ("test", "validation", "train") if len(split := inputs.posts[name]))
    if settings.data is None and adds_scenes(settings):  # it has only descriptions
        row = row | {"image": str(files("sklearn.datasets.images") / "china.jpg"), "target": None}
    words = ["visp", "generate", "--model", str(model), "--image", row["image"]]
    if row.get("target"):
        words += _flag("--target", row["target"])
    read_by_ranker = filter(None, (entry.get("options", {}).get("column") for entry in saved_rewards(model)))
    for name in dict.fromkeys([*processor.prompt_columns, *read_by_ranker]):
        words += _flag("--field", f"{name}={_joined(row[name])}") if name != "target" and name in row else []
    for part, spec in processor.extractors.items():
        words += _part_flags(part, getattr(settings, f"{part}_extractor") or spec, row)
    return words + _ranker_flags(model, inputs, row)


def _part_flags(part: str, spec: str, row: Row) -> list[str]:
    """The tool's own weights, which are not saved; or the table's cell, if no tool could read the picture."""
    try:
        check_usable(part, spec)
    except UserError:
        return ["--objects", *row[part]] if part == "objects" else _flag(f"--{part}", row[part])
    return [] if shareable(spec) == spec else [f"--{part}_extractor", spec]


def _ranker_flags(model: Path, inputs: Inputs, row: Row) -> list[str]:
    """Plug-ins are named again. A ranker that may need a secret, or a column that --image lacks, is passed over."""
    settings, decoding, saved = inputs.settings, inputs.processor.decoding, saved_rewards(model)
    plugins = [spec.source for spec in map(parse_spec, settings.ranker or settings.reward) if spec.plugin]
    has_own_columns = bool(row.keys() - _OUR_COLUMNS - set(inputs.processor.prompt_columns))
    if any(entry.get("withheld") for entry in saved) or (has_own_columns and plugins):
        return ["--k", "1"] if decoding.method == "sample" and decoding.k > 1 else []
    return ["--reward", *plugins] if plugins and decoding.method != "greedy" and decoding.k > 1 else []


def _flag(name: str, value: str) -> list[str]:
    value = "".join(letter if letter.isprintable() else " " for letter in value)
    return [f"{name}={value}"] if value.startswith("-") else [name, value]


def _joined(cell: object) -> str:
    return ", ".join(map(str, cell)) if isinstance(cell, list) else str(cell)
