"""A run's posts and its detector's data, with the held-out posts kept out of all that it learns from."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import check_usable, choose_extractors
from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import prompt_fields, read_posts
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits, why_empty
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.task import Task, bundled_source
from visp_trl.errors import UserError
from visp_trl.migrations.stopped_runs import resumed_run_splits
from visp_trl.pipeline.run_folder import recorded_content
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import PARTS, RunSettings, Settings

logger = logging.getLogger(__name__)


def read_generator_rows(
    settings: RunSettings, required: Collection[str] | None = None, fields: Collection[str] = ()
) -> list[Row]:
    source = settings.data or demo_folder() / "posts.jsonl"
    return read_posts(
        source,
        required,
        fields=fields,
        optional_target=settings.optional_target,
        columns=column_map(settings.columns),
        skip_bad_rows=settings.skip_bad_rows,
    )


def starting_rows(settings: Settings) -> list[Row]:
    """The rows of `--data`; or else those of the bundled data, or of the demo set."""
    if settings.data is None and (source := bundled_source(settings)) and source.rows:
        logger.info("Using the package's scenes: model-written comments on descriptions that stand in for photos.")
        return source.rows()
    if settings.data is None:
        logger.info("Using the demo set. It is synthetic: model-written comments on pictures drawn by code.")
    return read_generator_rows(settings, fields=prompt_fields(settings))


def empty_splits(source: str | None, read: Sequence[Row], split: Sequence[Row]) -> dict[str, str]:
    """For each split that got none of the rows that were `read`, why."""
    names = [name for name in SPLITS if not any(row["split"] == name for row in split)]
    return {
        name: f"{source} has no {name.replace('train', 'training')} post. {why_empty(read, name)}" for name in names
    }


def check_splits(empty: dict[str, str], validates: bool, report_split: str) -> None:
    if "train" in empty:
        raise UserError(empty["train"])
    if validates and "validation" in empty:
        raise UserError(f"Validating during training needs a validation split, and {empty['validation']}")
    if report_split in empty:
        unvalidated = " and with no validation" if "validation" in empty else ""
        logger.warning("The run will end without a report%s: %s", unvalidated, empty[report_split])
    elif "validation" in empty:
        logger.warning("No stage will be validated: %s", empty["validation"])


def run_extractors(settings: Any, parts: Sequence[str], rows: Sequence[Row]) -> dict[str, str]:
    """For each part: the flag's tool, else the table's, else the preset's."""
    asked = {part: getattr(settings, f"{part}_extractor") for part in PARTS}
    return choose_extractors(parts, asked, rows, default_ocr=settings.default_ocr_extractor)


def load_run_posts(
    settings: Settings, rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device, task: Task
) -> Splits:
    """`rows`, which are split already, with all that their prompts need."""
    splits = Splits.of(fill_context(rows, extractors, device, task=task))
    return resumed_run_splits(splits, recorded_content(settings, "data"), settings, extractors, device)


def with_one_prompt(rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device, task: Task) -> Splits:
    """The splits, with only the first training post's picture read. Each tool that the others need is checked."""
    for part, spec in extractors.items():
        if any(row.get(part) is None for row in rows):
            check_usable(part, spec)
    first = next(place for place, row in enumerate(rows) if row["split"] == "train")
    read = fill_context([rows[first]], extractors, device, task=task)
    return Splits.of([*rows[:first], *read, *rows[first + 1 :]])
