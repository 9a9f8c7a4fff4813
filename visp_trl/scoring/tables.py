"""What `visp score` does, and the resumable output that `visp generate` shares with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from visp_trl import __version__
from visp_trl.context.specs import ExtractorSpec
from visp_trl.data.examples import read_examples
from visp_trl.data.messages import Message
from visp_trl.data.prompt_templates import with_fields
from visp_trl.data.rows import Row, images_of
from visp_trl.data.tables.predictions import predicted_rows, read_predictions
from visp_trl.data.tables.sources import table_files
from visp_trl.jobs import partial_output
from visp_trl.jobs.fingerprints import with_image_hashes
from visp_trl.jobs.outputs import check_outputs
from visp_trl.jobs.partial_output import PartialOutput, Work
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.loading import base_models, load_processor
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.policies.prompts import build_prompt
from visp_trl.scoring.fingerprints import files_of_spec
from visp_trl.scoring.inference import tokens_for_rewards
from visp_trl.scoring.loading import load_rewards
from visp_trl.scoring.ranker import saved_trained_models
from visp_trl.scoring.specs import parse_specs
from visp_trl.scoring.weighted_sum import WeightedSum, or_none
from visp_trl.settings.reward_options import RewardOptions, deciding, read_options
from visp_trl.storage import digest, file_digest, json_lines

_CPU_ROWS, _CPU_COMPLETIONS = 8, 20


def score_table(
    data: str | None,
    specs: Sequence[str],
    device: torch.device,
    precision: str,
    *,
    predictions: Path | None = None,
    reward_options: RewardOptions | str | None = None,
    model: str | None = None,
    output: str | None = None,
    overwrite: bool = False,
    **table_options: Any,
) -> None:
    """Score each row's `text` or its prediction, and save or print a line of JSON for it.

    Args:
        data: The table. With `predictions` there may be none.
        specs: The rewards, each as `SPEC[=WEIGHT]`.
        device: Where reward models run.
        precision: Their mixed precision.
        predictions: A file of `id` and `prediction`, to score in place of `text`, which is then the reference.
        reward_options: The options of each reward, by its name.
        model: A saved model, whose prompts, tokenizer and bundled models the rewards get.
        output: A JSON Lines file, which a stopped call goes on with. None prints the lines.
        overwrite: Replace a finished output, or another job's part of one.
        **table_options: `columns`, `skip_bad_rows` and `fetch_images`.
    """
    job = TableJob(str(data or predictions), output, overwrite, model, specs, reward_options) if output else None
    if predictions:
        rows = predicted_rows(predictions, read_examples(data, any_images=True, **table_options) if data else None)
        texts = read_predictions(predictions, rows)
    else:
        rows = read_examples(str(data), ("text",), **table_options)
        texts = [row["text"] for row in rows]
    if model:
        processor = load_processor(local_folder(model))
        rows = with_fields(rows, processor.prompt_columns)
    if job:
        job.protect_images(rows)
        job.protect([predictions])
    prompts = _prompts(rows, processor) if model else list(map(_prompt_without_model, rows))
    ids = tokens_for_rewards(texts, processor if model else None)
    trained = saved_trained_models(local_folder(model)) if model else {}
    rewards = load_rewards(specs, options=reward_options, device=device, precision=precision, **trained)
    for reward in rewards.rewards:
        reward.function.check_rows(rows)

    def lines(part: slice) -> list[dict[str, Any]]:
        total, by_reward = rewards.score(rows[part], prompts[part], texts[part], ids[part])
        records = [{"id": row["id"], "score": or_none(value)} for row, value in zip(rows[part], total, strict=True)]
        if len(by_reward) > 1:
            for index, record in enumerate(records):
                record["rewards"] = {name: or_none(scores[index]) for name, scores in by_reward.items()}
        return records

    size = part_size(rewards, device)
    if job:
        flags = {"mixed_precision": precision} | ({"predictions": digest(texts)} if predictions else {})
        job.write(rows, flags, lambda part, _: lines(part), size)
    else:
        for part in partial_output.parts(len(rows), size):
            print(json_lines(lines(part)), end="", flush=True)


def _prompts(rows: Sequence[Row], processor: PolicyProcessor) -> list[str | list[Message]]:
    """Each row's prompt, which is empty if the row lacks a part of it."""
    needed = [*processor.prompt_columns, *(["target"] if processor.needs_target else [])]
    return [processor.reward_prompt(row) if all(row.get(name) is not None for name in needed) else "" for row in rows]


def _prompt_without_model(row: Row) -> str | list[Message]:
    """A table's `prompt`, as in TRL's data, or else the paper's."""
    if row.get("prompt"):
        return row["prompt"]
    return build_prompt(row, ["ocr"]) if row.get("target") else ""


class TableJob:
    """The output of `visp score` or `visp generate`: it replaces no input, and resumes only if none has changed.

    Make it before the table is read or a model loaded, since it checks the output.
    """

    def __init__(
        self,
        data: str,
        output: str,
        overwrite: bool,
        model: str | None,
        specs: Sequence[str],
        reward_options: RewardOptions | str | None,
        extractors: Sequence[str] = (),
    ) -> None:
        self._output = PartialOutput(Path(output).expanduser(), overwrite)
        self.protect(table_files(data))
        folders = [local_folder(model)] if model else []
        options = read_options(reward_options)
        rewards = map(files_of_spec, parse_specs(specs, options))
        self._names = {"the rewards": specs, "the extractors": extractors, "visp-trl's version": __version__}
        if deciding(options):
            self._names["--reward_options"] = digest(deciding(options))
        self._files = {
            "the model": _model_files([*folders, *(base for folder in folders for base in base_models(folder))]),
            "the rewards' files": [file for files in rewards for file in files.values()],
            "the extractors' weights": _model_files([ExtractorSpec.parse(spec).weights for spec in extractors]),
        }
        self.protect([file for files in self._files.values() for file in files])
        self._output.refuse_finished()
        # Before they are loaded, or a change in between would be recorded as what the lines came from.
        self._contents = {name: [file_digest(file) for file in files] for name, files in self._files.items()}

    def protect_images(self, rows: Sequence[Row]) -> None:
        self.protect([path for row in rows for path in images_of(row)])

    def write(
        self, rows: Sequence[Row], options: dict[str, Any], work: Work, size: int, seed: int | None = None
    ) -> None:
        flags = {f"--{name}": value for name, value in options.items()}
        job = {"the data": with_image_hashes(rows)} | self._names | self._contents | flags
        self._output.write([row["id"] for row in rows], job, work, size, seed)

    def protect(self, inputs: Sequence[str | Path | None]) -> None:
        check_outputs(self._output.files, inputs=inputs, flag="--output")


def part_size(rewards: WeightedSum | None, device: torch.device, k: int = 1) -> int:
    """How many rows are scored and saved at once: few on a CPU, where a row can take many seconds."""
    if device.type != "cpu" or (rewards and rewards.waits):
        return partial_output.PART_SIZE
    return min(partial_output.PART_SIZE, _CPU_ROWS, max(1, _CPU_COMPLETIONS // k))


def _model_files(names: Sequence[str | Path]) -> list[Path]:
    """The files of these models, but for JSON Lines, checkpoints and hidden files, which no model reads."""
    files = []
    for path in (Path(name) for name in names if name):
        files += [path] if path.is_file() else []
        for file in sorted(path.rglob("*")):
            is_set_aside = any(part.startswith((".", "checkpoint-")) for part in file.relative_to(path).parts)
            if file.is_file() and file.suffix not in (".jsonl", ".partial") and not is_set_aside:
                files.append(file)
    return files
