"""What `visp generate` does: generate with a saved or a stock model for one request, or for each row of a table."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch

from visp_trl.data.examples import read_examples
from visp_trl.data.rows import Row
from visp_trl.data.tables.cells import fold
from visp_trl.errors import UserError
from visp_trl.generation.completions import (
    Completions,
    Images,
    Prompt,
    completions_per_row,
    request_row,
    rows_per_batch,
    with_own_prompt,
)
from visp_trl.generation.generator import SarcasmGenerator
from visp_trl.generation.selection import Candidates
from visp_trl.jobs.partial_output import Work
from visp_trl.models.pretrained import local_folder
from visp_trl.policies.loading import is_stock, load_processor
from visp_trl.policies.processor import Decoding, PolicyProcessor, describe_unfit
from visp_trl.scoring.tables import TableJob, part_size
from visp_trl.settings.reward_options import RewardOptions
from visp_trl.settings.schema import PARTS

logger = logging.getLogger(__name__)

_FIXED_BY_DECODING = {"beam": {"temperature": 1, "top_k": 0}, "greedy": {"temperature": 1, "top_k": 0, "k": 1}}


@dataclass(frozen=True)
class SavedModel:
    """A saved model and how to run it, so that a command can check its inputs before it loads the weights.

    Attributes:
        name: A folder or a Hub id.
        decoding: The options of `SarcasmGenerator.batch` that replace the saved ones, such as `{"k": 3}`.
        prompting: The further keywords of `SarcasmGenerator.from_pretrained`, such as `{"system_prompt": "Be brief."}`.

    The other attributes are the arguments of `SarcasmGenerator.from_pretrained`.
    """

    name: str
    device: torch.device
    precision: str
    reward: Sequence[str] = ()
    reward_options: RewardOptions | str | None = None
    extractors: Mapping[str, str] = field(default_factory=dict)
    show_toxic: bool = False
    decoding: Mapping[str, Any] = field(default_factory=dict)
    prompting: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def processor(self) -> PolicyProcessor:
        """The saved one. A stock model's, or one with other settings, comes with the weights."""
        if self.prompting or is_stock(self.name):
            return self.load().processor
        return load_processor(local_folder(self.name))

    def load(self) -> SarcasmGenerator:
        """Load the weights, once, and refuse a decoding option that would have no effect."""
        return self._generator

    @cached_property
    def _generator(self) -> SarcasmGenerator:
        generator = SarcasmGenerator.from_pretrained(
            self.name,
            reward=self.reward,
            reward_options=self.reward_options,
            extractors=self.extractors,
            device=self.device,
            precision=self.precision,
            show_toxic=self.show_toxic,
            **self.prompting,
        )
        method = self.decoding.get("decoding", generator.processor.decoding.method)
        for name, neutral in _FIXED_BY_DECODING.get(method, {}).items():
            if self.decoding.get(name, neutral) != neutral:
                raise UserError(
                    f"--{name} has no effect on {method} decoding. Leave it out, or pass --decoding sample."
                )
        return generator


def generate_for_request(
    model: SavedModel,
    images: Images,
    prompt: Prompt | None,
    columns: Row,
    fields: Sequence[str] = (),
    seed: int | None = None,
) -> Candidates:
    """Generate and rank the completions for one prompt.

    Args:
        model: The model to generate with.
        images: Those that it is shown.
        prompt: The user's own, if any.
        columns: The `target`, `ocr`, `caption` and `objects`, where they are known.
        fields: `NAME=VALUE` for each other column of the model's prompt template.
        seed: Seeds the sampling. None draws one.

    Returns:
        The candidates, best first.
    """
    processor = model.processor
    row = request_row(processor, images, prompt, columns | parse_fields(fields, processor.prompt_columns))
    for part in PARTS:
        if part in model.extractors and row.get(part) is not None:
            raise UserError(f"--{part}_extractor has nothing to read, since --{part} is given. Leave one out.")
    if processor.template_of(row) == processor.prompt_template:
        if missing := [name for name in processor.prompt_columns if name not in row]:
            flag = "--prompt TEXT" if missing[0] == "prompt" else f"--field {missing[0]}=VALUE"
            raise UserError(f"This model's prompt needs {flag}. It is: {processor.prompt_template}")
        if processor.needs_target and not row.get("target"):
            raise UserError("This model needs a target: --image goes with --target, such as --target 'the weather'.")
    return model.load().batch([row], seed=seed, **model.decoding)[0]


def parse_fields(pairs: Sequence[str], prompt_columns: Sequence[str]) -> dict[str, str]:
    """Read the `NAME=VALUE` of each `--field`. A name is one of the prompt's columns in any letter case."""
    columns, fields = {fold(name): name for name in prompt_columns}, {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not value.strip() or name == "image":
            raise UserError(f"--field takes NAME=VALUE, such as product=kettle, not {pair!r}.")
        fields[columns.get(fold(name), name)] = value
    return fields


def generate_for_table(
    model: SavedModel,
    data: str,
    output: str,
    *,
    columns: Mapping[str, str] | None = None,
    skip_bad_rows: bool = False,
    fetch_images: bool = False,
    select: Callable[[list[Row]], list[Row]] | None = None,
    seed: int | None = None,
    with_candidates: bool = False,
    overwrite: bool = False,
) -> None:
    """Save the best completion for each row of a table. A call that was stopped goes on where it was.

    Args:
        model: The model to generate with.
        data: A table, or a folder of photos.
        output: The JSON Lines file, which gets an `id` and a `prediction` for each row.
        columns: The table's names for our columns.
        skip_bad_rows: Leave out the rows that cannot be used, where they would be an error.
        fetch_images: Fetch the images that the table gives as URLs.
        select: Picks the rows to generate for, such as those of one split. None takes all.
        seed: Seeds the sampling. None draws one, which a resumed call keeps.
        with_candidates: Also save every candidate with its scores.
        overwrite: Replace a finished output, or another job's part of one.
    """
    extractors = list(model.extractors.values())
    job = TableJob(data, output, overwrite, model.name, model.reward, model.reward_options, extractors)
    required = ("image", "target") if model.processor.needs_target else ("image",)
    fields = [name for name in model.processor.prompt_columns if name != "target"]
    options: dict[str, Any] = {"columns": columns, "skip_bad_rows": skip_bad_rows, "fetch_images": fetch_images}
    rows = read_examples(data, required, fields=fields, any_images=model.processor.reads_descriptions, **options)
    rows = [with_own_prompt(row, model.processor) for row in rows]
    if "target" in model.processor.prompt_columns:
        rows = [row | {"target": row.get("target")} for row in rows]
    job.protect_images(rows)
    if select:
        rows = select(rows)
    generator = model.load()
    rows = _fitting_rows(rows, generator.processor, skip_bad_rows)
    lines, size = _in_parts(rows, generator, generator.decoding(**model.decoding), with_candidates)
    flags = {**model.decoding, **model.prompting, "json": with_candidates, "mixed_precision": generator.precision}
    if generator.toxicity_filter is not None:
        flags["show_toxic"] = False  # filtered rows must not join a part that was saved without the filter
    job.write(rows, flags, lines, size, seed)
    if generator.toxicity_filter is not None:
        _log_filtered(Path(output).expanduser())


def _fitting_rows(rows: list[Row], processor: PolicyProcessor, skip_bad_rows: bool) -> list[Row]:
    if not (unfit := processor.unfit(rows)):
        return rows
    listing, fitting = describe_unfit(rows, unfit), [row for index, row in enumerate(rows) if index not in unfit]
    if not (skip_bad_rows and fitting):
        raise UserError(listing + "\nOr pass --skip_bad_rows to leave them out." * bool(fitting))
    logger.warning("%s\nThey are left out, as asked.", listing)
    return fitting


def _in_parts(
    rows: list[Row], generator: SarcasmGenerator, decoding: Decoding, with_candidates: bool
) -> tuple[Work, int]:
    """The function that gives the lines of a part of the rows, and the size of a part.

    It generates a whole batch at a time, which is faster, and ranks it in smaller parts, which are saved sooner.
    """
    k = completions_per_row(decoding)
    batch_size = rows_per_batch(generator.model, k)
    largest = part_size(generator.ranker, generator.model.device, k)
    size = next(size for size in range(largest, 0, -1) if batch_size % size == 0)

    @lru_cache(maxsize=1)
    def generate_batch(start: int, seed: int) -> tuple[list[Row], Completions]:
        return generator.generate(rows[start : start + batch_size], decoding, seed, start)

    def lines(part: slice, seed: int) -> list[dict[str, Any]]:
        offset = part.start % batch_size
        batch, completions = generate_batch(part.start - offset, seed)
        in_batch = slice(offset, offset + size)
        ranked = generator.select(batch[in_batch], completions.of_rows(in_batch))
        return [
            {"id": row["id"]} | candidates.as_prediction(with_candidates)
            for row, candidates in zip(rows[part], ranked, strict=True)
        ]

    return lines, size


def _log_filtered(output: Path) -> None:
    """Log how many completions were filtered out. The file tells, as a resumed job generated only some rows."""
    with output.open("rb") as file:
        counts = [(line["withheld"], line["prediction"] == "") for line in map(json.loads, file)]
    filtered = sum(withheld for withheld, _ in counts)
    left_empty = sum(is_empty for withheld, is_empty in counts if withheld)
    logger.info(
        "Completions filtered as toxic: %d in all. Rows left with an empty prediction: %d of %d.",
        *(filtered, left_empty, len(counts)),
    )
