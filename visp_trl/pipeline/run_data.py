"""A run's rows: read them, split them, and extract what their prompts need from the images."""

import logging
from collections.abc import Collection, Mapping, Sequence

import torch

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import check_usable, choose_extractors
from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import prompt_fields, read_examples
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits, split_rows, why_empty
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.task import Task, bundled_source
from visp_trl.errors import UserError
from visp_trl.migrations.stopped_runs import resumed_run_splits
from visp_trl.pipeline.run_folder import recorded_content
from visp_trl.settings.baselines import BaselineSettings
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import PARTS, RunSettings, Settings

logger = logging.getLogger(__name__)

_NOTHING_HELD_OUT = "every pair trains, since there is no --reward and no reference comment to score the model by."


def read_generator_rows(
    settings: RunSettings, required: Collection[str] | None = None, fields: Collection[str] = ()
) -> list[Row]:
    """Read the rows of `--data`, or else of the demo set."""
    source = settings.data or demo_folder() / "posts.jsonl"
    return read_examples(
        source,
        required,
        fields=fields,
        optional_target=settings.optional_target,
        columns=column_map(settings.columns),
        skip_bad_rows=settings.skip_bad_rows,
    )


def starting_rows(settings: Settings) -> list[Row]:
    """Read the rows of `--data`; or else those of the bundled data, or of the demo set."""
    if settings.data is None and (source := bundled_source(settings)) and source.rows:
        logger.info("Using the package's scenes: model-written comments on descriptions that stand in for photos.")
        return source.rows()
    if settings.data is None:
        logger.info("Using the demo set. It is synthetic: model-written comments on pictures drawn by code.")
    return read_generator_rows(settings, fields=prompt_fields(settings))


def split_run_rows(unsplit: Sequence[Row], settings: Settings, holds_out: bool) -> tuple[list[Row], dict[str, str]]:
    """Give each row its `split`. Returns the rows, and the reason for each split that got none."""
    resumes = bool(recorded_content(settings, "data"))
    if holds_out:
        rows = split_rows(unsplit, settings.seed, may_lose_most=resumes)
        empty = {
            name: f"{settings.data} has no {name.replace('train', 'training')} post. {why_empty(unsplit, name)}"
            for name in SPLITS
            if not any(row["split"] == name for row in rows)
        }
    else:
        rows = [row | {"split": "train"} for row in unsplit]
        empty = dict.fromkeys(("validation", "test"), _NOTHING_HELD_OUT)
    if not resumes:  # a run that resumes has passed this, on its own rows
        validates = any(stage.metric_for_best_model or stage.eval_steps for stage in (settings.sft, settings.ppo))
        _check_splits(empty, validates, settings.report_split)
    return rows, empty


def _check_splits(empty: dict[str, str], validates: bool, report_split: str) -> None:
    """Refuse an empty split that the run needs, and warn of one that it can do without."""
    if "train" in empty:
        raise UserError(empty["train"])
    if validates and "validation" in empty:
        raise UserError(f"Validating during training needs a validation split, and {empty['validation']}")
    if report_split in empty:
        unvalidated = " and with no validation" if "validation" in empty else ""
        logger.warning("The run will end without a report%s: %s", unvalidated, empty[report_split])
    elif "validation" in empty:
        logger.warning("No stage will be validated: %s", empty["validation"])


def run_extractors(settings: Settings | BaselineSettings, parts: Sequence[str], rows: Sequence[Row]) -> dict[str, str]:
    """Choose the extractor of each part of the prompt: the flag's, else the table's, else the preset's."""
    asked = {part: getattr(settings, f"{part}_extractor") for part in PARTS}
    return choose_extractors(parts, asked, rows, default_ocr=settings.default_ocr_extractor)


def extract_all_rows(
    settings: Settings, rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device, task: Task
) -> Splits:
    """Fill in the OCR text, captions and objects of the split rows. A resumed run keeps its own splits."""
    splits = Splits.of(fill_context(rows, extractors, device, task=task))
    return resumed_run_splits(splits, recorded_content(settings, "data"), settings, extractors, device)


def extract_first_row(
    settings: Settings, rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device, task: Task
) -> Splits:
    """Fill in the first training row alone, and only check the extractors that the others need."""
    for part, spec in extractors.items():
        if any(row.get(part) is None for row in rows):
            check_usable(part, spec)
    first = next(place for place, row in enumerate(rows) if row["split"] == "train")
    read = fill_context([rows[first]], extractors, device, task=task)
    return Splits.of([*rows[:first], *read, *rows[first + 1 :]])
