"""What `generate` and `score` read: it must not be written over, and a resumed job must find it unchanged."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from visp_trl import __version__
from visp_trl.data.rows import Row
from visp_trl.data.tables.reading import table_files
from visp_trl.jobs import partial_output
from visp_trl.jobs.outputs import check_outputs
from visp_trl.jobs.partial_output import PartialOutput, Work
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.loading import base_models
from visp_trl.scoring.fingerprints import files_of_spec
from visp_trl.scoring.loading import own_options
from visp_trl.scoring.mix import RewardMix
from visp_trl.settings.reward_options import deciding, read_options
from visp_trl.storage import digest, file_digest

_CPU_POSTS, _CPU_COMMENTS = 8, 20


class TableJob:
    """Made before the table is read or a model loaded, since it checks the output."""

    def __init__(self, arguments: Namespace, extractors: Sequence[str] = ()) -> None:
        self._output = PartialOutput(Path(arguments.output).expanduser(), arguments.overwrite)
        self._protect(table_files(arguments.data))
        model = [local_folder(arguments.model)] if arguments.model else []
        options = read_options(arguments.reward_options)
        rewards = map(files_of_spec, arguments.reward, own_options(arguments.reward, options))
        self._names = {"the rewards": arguments.reward, "the extractors": extractors, "visp-trl's version": __version__}
        if deciding(options):
            self._names["--reward_options"] = digest(deciding(options))
        self._files = {
            "the model": _model_files([*model, *(base for folder in model for base in base_models(folder))]),
            "the rewards' files": [file for files in rewards for file in files.values()],
            "the extractors' weights": _model_files([spec.partition(":")[2] for spec in extractors]),
        }
        self._protect([file for files in self._files.values() for file in files])
        self._output.refuse_finished()
        # Before they are loaded, or a change in between would be recorded as what the lines came from.
        self._contents = {name: [file_digest(file) for file in files] for name, files in self._files.items()}

    def protect_pictures(self, rows: Sequence[Row]) -> None:
        self._protect([row.get("image") for row in rows])

    def write(
        self, rows: Sequence[Row], options: dict[str, Any], work: Work, size: int, seed: int | None = None
    ) -> None:
        data = [row | {"image": row.get("image") and file_digest(row["image"])} for row in rows]
        flags = {f"--{name}": value for name, value in options.items()}
        job = {"the data": data} | self._names | self._contents | flags
        self._output.write([row["id"] for row in rows], job, work, size, seed)

    def _protect(self, inputs: Sequence[Any]) -> None:
        check_outputs(self._output.files, inputs=inputs, flag="--output")


def part_size(rewards: RewardMix | None, device: torch.device, comments_each: int = 1) -> int:
    """How many posts are scored and saved at once: few on a CPU, where a post can take many seconds."""
    if device.type != "cpu" or (rewards and rewards.waits):
        return partial_output.PART_SIZE
    return min(partial_output.PART_SIZE, _CPU_POSTS, max(1, _CPU_COMMENTS // comments_each))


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
