"""What `visp score` does, and the resumable output that `visp generate` shares with it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from visp_trl import __version__
from visp_trl.data.examples import read_examples
from visp_trl.data.prompt_templates import with_fields
from visp_trl.data.rows import Row
from visp_trl.data.tables.sources import table_files
from visp_trl.jobs import partial_output
from visp_trl.jobs.outputs import check_outputs
from visp_trl.jobs.partial_output import PartialOutput, Work
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.loading import base_models, load_processor
from visp_trl.policies.prompts import build_prompt
from visp_trl.scoring.fingerprints import files_of_spec
from visp_trl.scoring.loading import load_rewards
from visp_trl.scoring.ranker import saved_trained_models
from visp_trl.scoring.specs import parse_specs
from visp_trl.scoring.weighted_sum import Scores, WeightedSum, or_none
from visp_trl.settings.reward_options import RewardOptions, deciding, read_options
from visp_trl.storage import digest, file_digest, json_lines

_CPU_ROWS, _CPU_COMPLETIONS = 8, 20


def score_table(
    data: str,
    specs: Sequence[str],
    device: torch.device,
    precision: str,
    *,
    reward_options: RewardOptions | str | None = None,
    model: str | None = None,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    output: str | None = None,
    overwrite: bool = False,
) -> None:
    """Score each row's `text`, and save or print a line of JSON for it.

    Args:
        data: The table.
        specs: The rewards, each as `SPEC[=WEIGHT]`.
        device: Where reward models run.
        precision: Their mixed precision.
        reward_options: The options of each reward, by its name.
        model: A saved model, whose prompts, tokenizer and bundled models the rewards get.
        columns: The table's names for our columns.
        skip_bad_rows: Leave out the rows that cannot be used, where they would be an error.
        output: A JSON Lines file, which a stopped call goes on with. None prints the lines.
        overwrite: Replace a finished output, or another job's part of one.
    """
    job = TableJob(data, output, overwrite, model, specs, reward_options) if output else None
    rows = read_examples(data, ("text",), columns=columns, skip_bad_rows=skip_bad_rows)
    if model:
        rows = with_fields(rows, load_processor(local_folder(model)).prompt_columns)
    if job:
        job.protect_images(rows)
    rewards, score = _row_scorer(rows, specs, model, device, precision, reward_options)

    def lines(part: slice) -> list[dict[str, Any]]:
        total, by_reward = score(part)
        records = [{"id": row["id"], "score": or_none(value)} for row, value in zip(rows[part], total, strict=True)]
        if len(by_reward) > 1:
            for index, record in enumerate(records):
                record["rewards"] = {name: or_none(scores[index]) for name, scores in by_reward.items()}
        return records

    size = part_size(rewards, device)
    if job:
        job.write(rows, {"mixed_precision": precision}, lambda part, _: lines(part), size)
    else:
        for part in partial_output.parts(len(rows), size):
            print(json_lines(lines(part)), end="", flush=True)


def _row_scorer(
    rows: Sequence[Row],
    specs: Sequence[str],
    model: str | None,
    device: torch.device,
    precision: str,
    options: RewardOptions | str | None = None,
) -> tuple[WeightedSum, Callable[[slice], Scores]]:
    """Load the rewards, to score the `text` of any slice of `rows`.

    Without a `model` there is no tokenizer, so `completion_ids` numbers the words.
    """
    texts = [row["text"] for row in rows]
    if model:
        folder = local_folder(model)
        processor, trained = load_processor(folder), saved_trained_models(folder)
        ids = [[*tokens, processor.end_token_ids()[0]] for tokens in processor.tokenize_completions(texts)]
        needed = [*processor.prompt_columns, *(["target"] if processor.needs_target else [])]
        prompts = [processor.prompt(row) if all(row.get(name) is not None for name in needed) else "" for row in rows]
    else:
        trained, prompts = {}, list(map(_prompt_without_model, rows))
        numbers: dict[str, int] = {}
        ids = [[numbers.setdefault(word, len(numbers)) for word in text.split()] for text in texts]
    rewards = load_rewards(specs, options=options, device=device, precision=precision, **trained)
    for reward in rewards.rewards:
        reward.function.check_rows(rows)
    return rewards, lambda part: rewards.score(rows[part], prompts[part], texts[part], ids[part])


def _prompt_without_model(row: Row) -> str:
    """A table's `prompt`, as in TRL's data, or else the paper's."""
    if isinstance(row.get("prompt"), str):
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
        self._protect(table_files(data))
        folders = [local_folder(model)] if model else []
        options = read_options(reward_options)
        rewards = map(files_of_spec, parse_specs(specs, options))
        self._names = {"the rewards": specs, "the extractors": extractors, "visp-trl's version": __version__}
        if deciding(options):
            self._names["--reward_options"] = digest(deciding(options))
        self._files = {
            "the model": _model_files([*folders, *(base for folder in folders for base in base_models(folder))]),
            "the rewards' files": [file for files in rewards for file in files.values()],
            "the extractors' weights": _model_files([spec.partition(":")[2] for spec in extractors]),
        }
        self._protect([file for files in self._files.values() for file in files])
        self._output.refuse_finished()
        # Before they are loaded, or a change in between would be recorded as what the lines came from.
        self._contents = {name: [file_digest(file) for file in files] for name, files in self._files.items()}

    def protect_images(self, rows: Sequence[Row]) -> None:
        self._protect([row.get("image") for row in rows])

    def write(
        self, rows: Sequence[Row], options: dict[str, Any], work: Work, size: int, seed: int | None = None
    ) -> None:
        data = [row | {"image": row.get("image") and file_digest(row["image"])} for row in rows]
        flags = {f"--{name}": value for name, value in options.items()}
        job = {"the data": data} | self._names | self._contents | flags
        self._output.write([row["id"] for row in rows], job, work, size, seed)

    def _protect(self, inputs: Sequence[str | Path | None]) -> None:
        check_outputs(self._output.files, inputs=inputs, flag="--output")


def part_size(rewards: WeightedSum | None, device: torch.device, k: int = 1) -> int:
    """How many rows are scored and saved at once: few on a CPU, where a row can take many seconds."""
    if device.type != "cpu" or (rewards and rewards.waits):
        return partial_output.PART_SIZE
    return min(partial_output.PART_SIZE, _CPU_ROWS, max(1, _CPU_COMPLETIONS // k))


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
