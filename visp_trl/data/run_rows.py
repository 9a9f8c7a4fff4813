"""Read and split the rows that a run's settings name."""

import logging
from collections.abc import Collection, Sequence

from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import prompt_fields, read_examples
from visp_trl.data.rows import Row
from visp_trl.data.splits import split_rows, why_empty
from visp_trl.data.tables.sources import SPLITS
from visp_trl.data.task import bundled_source
from visp_trl.errors import UserError
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import RunSettings, Settings

logger = logging.getLogger(__name__)

_NOTHING_HELD_OUT = "every pair trains, since there is no --reward and no reference completion to score by."


def read_run_rows(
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
        fetch_images=settings.fetch_images,
        any_images=isinstance(settings, Settings)
        and not required
        and bool(settings.policy_model or settings.sft_model),
        completion_template=settings.completion_template if isinstance(settings, Settings) else None,
    )


def starting_rows(settings: Settings) -> list[Row]:
    """Read the rows of `--data`; or else those of the bundled data, or of the demo set."""
    if settings.data is None and (source := bundled_source(settings)) and source.rows:
        logger.info("Using the package's `%s`: model-written comments on descriptions of photos.", settings.written_set)
        return source.rows()
    if settings.data is None:
        logger.info("Using the demo set. It is synthetic: model-written comments on images drawn by code.")
    return read_run_rows(settings, fields=prompt_fields(settings))


def split_run_rows(
    unsplit: Sequence[Row], settings: Settings, holds_out: bool, resumes: bool
) -> tuple[list[Row], dict[str, str]]:
    """Give each row its `split`. Returns the rows, and the reason for each split that got none."""
    if holds_out:
        rows = split_rows(unsplit, settings.seed, may_lose_most=resumes)
        empty = {
            name: f"{settings.data} has no {name.replace('train', 'training')} row. {why_empty(unsplit, name)}"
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
