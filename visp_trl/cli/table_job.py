"""What `generate` and `score` read: it must not be written over, and a resumed job must find it unchanged."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from visp_trl import __version__
from visp_trl.data.rows import Row
from visp_trl.data.tables import table_files
from visp_trl.models.pretrained import inside_run, local_folder
from visp_trl.outputs import check_outputs
from visp_trl.partial_output import PartialOutput, Work
from visp_trl.policies.loading import base_models
from visp_trl.scoring.loading import parse_spec
from visp_trl.settings.reward_options import deciding, read_options
from visp_trl.storage import digest, file_digest


class TableJob:
    """Made before the table is read or a model loaded, since it checks the output."""

    def __init__(self, arguments: Namespace, extractors: Sequence[str] = ()) -> None:
        self._output = PartialOutput(Path(arguments.output).expanduser(), arguments.overwrite)
        self._protect(table_files(arguments.data))
        model = [local_folder(arguments.model)] if arguments.model else []
        rewards = [spec.plugin or spec.location for spec in map(parse_spec, arguments.reward)]
        self._names = {"the rewards": arguments.reward, "the extractors": extractors, "visp-trl's version": __version__}
        if options := deciding(read_options(arguments.reward_options)):
            self._names["--reward_options"] = digest(options)
        self._files = {
            "the model": _model_files([*model, *(base for folder in model for base in base_models(folder))]),
            "the rewards' files": _model_files([inside_run(name, "reward") for name in rewards if name]),
            "the extractors' weights": _model_files([spec.partition(":")[2] for spec in extractors]),
        }
        self._protect([file for files in self._files.values() for file in files])
        self._output.refuse_finished()

    def protect_pictures(self, rows: Sequence[Row]) -> None:
        self._protect([row.get("image") for row in rows])

    def write(self, rows: Sequence[Row], options: dict[str, Any], work: Work, seed: int | None = None) -> None:
        data = [row | {"image": row.get("image") and file_digest(row["image"])} for row in rows]
        contents = {name: [file_digest(file) for file in files] for name, files in self._files.items()}
        flags = {f"--{name}": value for name, value in options.items()}
        self._output.write([row["id"] for row in rows], {"the data": data} | self._names | contents | flags, work, seed)

    def _protect(self, inputs: Sequence[Any]) -> None:
        check_outputs(self._output.files, inputs=inputs, flag="--output")


def _model_files(names: Sequence[str | Path]) -> list[Path]:
    """No model reads JSON Lines, a checkpoint or a hidden file, so results may be kept in its folder."""
    files = []
    for path in (Path(name) for name in names if name):
        files += [path] if path.is_file() else []
        files += [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file()
            and file.suffix not in (".jsonl", ".partial")
            and not any(part.startswith((".", "checkpoint-")) for part in file.relative_to(path).parts)
        ]
    return files
