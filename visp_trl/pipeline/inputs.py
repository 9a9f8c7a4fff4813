"""Load and check everything that a run will need, before any training starts."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers.integrations import get_available_reporting_integrations

from visp_trl import launch
from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import check_usable, run_extractors, shareable
from visp_trl.data.examples import PAIR
from visp_trl.data.messages import system_message_of
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.data.run_rows import split_run_rows, starting_rows
from visp_trl.data.splits import Splits
from visp_trl.data.task import Task, brings_rows, with_bundled_rows
from visp_trl.errors import UserError
from visp_trl.jobs.disk_space import Size, size_of
from visp_trl.migrations.stopped_runs import resumed_run_splits
from visp_trl.pipeline import idle_settings, task
from visp_trl.pipeline.policies import check_policy, starting_policy, with_kept_filter
from visp_trl.pipeline.rewards import RewardStage, check_given_models, load_reward_stage
from visp_trl.pipeline.run_record import recorded_content
from visp_trl.policies.image_views import log_shrinking
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reports.independence import check_metric_models
from visp_trl.reports.scored_rows import report_columns
from visp_trl.scoring.specs import RunSpecs, Spec, option_names
from visp_trl.settings.reward_options import refuse_unknown_rewards
from visp_trl.settings.schema import Settings

logger = logging.getLogger(__name__)

DataByFlag = Mapping[str, Mapping[str, Sequence[Row]] | None]
"""For each data flag, such as `reward_data`, its rows by split. None if the run does not use the flag."""


@dataclass
class Inputs:
    """All that a run's stages read, loaded and checked."""

    settings: Settings
    """Fitted to the task and the data."""
    splits: Splits
    why_empty: dict[str, str]
    """The reason, for each split that has no row."""
    unextracted: int
    """The number of rows that still lack their OCR text, caption or objects. Only a dry run leaves any."""
    extra_rows: list[Row]
    """Those of `--extra_text`, for SFT."""
    processor: PolicyProcessor
    policy_name: str
    policy_size: Size
    reward_stage: RewardStage | None
    """With its data; None if the run trains no reward model."""
    specs: RunSpecs
    ranker: list[Spec]
    """The rewards that rank the model's completions; there may be none."""

    @property
    def data(self) -> DataByFlag:
        """The splits that each data flag gave."""
        extra = {"train": self.extra_rows} if self.extra_rows else None
        of_reward = {self.reward_stage.data_flag: self.reward_stage.data} if self.reward_stage else {}
        return {"data": self.splits, "reward_data": None, "extra_text": extra, **of_reward}


def load_inputs(asked: Settings, extracts_all: bool = True) -> Inputs:
    """Read and check the data, the policy and the rewards, and fit the settings to them. Nothing is trained.

    Args:
        asked: The settings as the user gave them.
        extracts_all: Whether OCR, captions and objects are extracted for every row. A dry run does a single one.
    """
    check_reporting(asked.report_to)
    refuse_unknown_rewards(asked.reward_options, option_names(*RunSpecs.of(asked), judge=asked.judge))

    # The data, and the settings that suit it.
    settings, run_task = task.with_task(asked)
    settings = with_kept_filter(settings)
    unsplit = starting_rows(settings)
    settings, run_task = task.with_table_prompts(unsplit, settings, run_task)
    settings = task.fitted_to(unsplit, settings, run_task)
    table = idle_settings.Table(
        task.has_references(unsplit, settings),
        task.learns_from_pairs(unsplit, settings),
        has_held_out=not task.has_nothing_to_score(unsplit, settings),
    )
    idle_settings.refuse_idle(asked, (settings, idle_settings.idle_in_run(settings, table)))
    recorded = recorded_content(settings, "data")
    table_rows, why_empty = split_run_rows(unsplit, settings, table.has_held_out, resumes=bool(recorded))
    rows = with_bundled_rows(table_rows, settings)
    trained = 0 if settings.extra_text else sum(row["split"] == "train" for row in rows)
    too_short = idle_settings.idle_in_length(settings, trained, launch.state().num_processes)
    idle_settings.refuse_idle(asked, (settings, too_short))
    report_columns(settings.report_by, [row for row in rows if row["split"] == settings.report_split] or rows)
    specs = RunSpecs.of(settings)
    stage = load_reward_stage(specs.both, settings, table_rows, rows)

    # The models, each tried on that data.
    policy, processor = starting_policy(settings)
    processor.task = run_task
    # Not through the settings, which a resumed run must find as it recorded them.
    system_messages = {system_message_of(row) for row in rows if row["split"] == "train"}
    if len(system_messages) == 1 and not settings.system_prompt:
        processor.system_prompt = system_messages.pop() or processor.system_prompt
    logger.info("Policy: %s.", policy.describe())
    check_policy(settings, policy, processor)
    _check_rows(rows, processor, settings, table.has_pairs)
    if stage:
        stage.check_policy(processor, rows)
    ranker, bundled_size = check_given_models(settings, processor, rows, specs, stage)
    check_metric_models(settings)

    # Extraction is slow, so it comes after the checks.
    extractors, device = _choose_extractors(settings, processor, unsplit), launch.state().device
    processor.extractors = {part: shareable(spec) for part, spec in extractors.items()}
    unextracted = 0 if extracts_all else sum(any(row.get(part) is None for part in extractors) for row in rows)
    if unextracted:
        splits = _extract_first_row(rows, extractors, run_task)
    else:
        splits = Splits.of(fill_context(rows, extractors, device, task=run_task))
        splits = resumed_run_splits(splits, recorded, settings, extractors, device)
    logger.info("Examples: %s.", ", ".join(f"{len(split)} {name}" for name, split in splits.items()))
    extra_rows = _load_extra_rows(settings, run_task, splits, processor)
    if stage and not unextracted:
        stage.fill_context(extractors, device)
    size = size_of(policy)._replace(bundled_models=bundled_size)
    return Inputs(
        settings, splits, why_empty, unextracted, extra_rows, processor, policy.describe(), size, stage, specs, ranker
    )


def _check_rows(rows: Sequence[Row], processor: PolicyProcessor, settings: Settings, has_pairs: bool) -> None:
    processor.needs_target &= all(row.get("target") for row in rows)
    processor.check_rows(rows)
    # A test row's reference is only compared as text.
    trained_columns = ("text", OTHER_TEXTS, *(PAIR if has_pairs else ()))
    processor.check_completions([row for row in rows if row["split"] != "test"], trained_columns)
    if brings_rows(settings) and not processor.reads_descriptions:
        raise UserError(task.NEEDS_A_VLM)
    if brings_rows(settings) and not (processor.sees_images or "caption" in processor.extractors):
        raise UserError("A text-only model reads a described scene as its caption. Add `caption` to --prompt_parts.")
    if processor.examples_from and "caption" not in processor.extractors:
        raise UserError(
            f"`{processor.examples_from}` finds its examples by a caption. Add `caption` to --prompt_parts."
        )
    log_shrinking(processor, rows)


def _choose_extractors(settings: Settings, processor: PolicyProcessor, rows: Sequence[Row]) -> dict[str, str]:
    if not settings.sft_model:
        return run_extractors(settings, list(processor.extractors), rows)
    saved = processor.extractors
    return {part: getattr(settings, f"{part}_extractor") or shareable(spec) for part, spec in saved.items()}


def _extract_first_row(rows: Sequence[Row], extractors: Mapping[str, str], run_task: Task) -> Splits:
    """Fill in the first training row alone, and only check the extractors that the others need."""
    for part, spec in extractors.items():
        if any(row.get(part) is None for row in rows):
            check_usable(part, spec)
    first = next(place for place, row in enumerate(rows) if row["split"] == "train")
    read = fill_context([rows[first]], extractors, launch.state().device, task=run_task)
    return Splits.of([*rows[:first], *read, *rows[first + 1 :]])


def _load_extra_rows(settings: Settings, run_task: Task, splits: Splits, processor: PolicyProcessor) -> list[Row]:
    if not settings.extra_text or settings.sft.skipped or settings.sft_model:
        return []
    rows = run_task.extra_rows(settings, splits, recorded_content(settings, "extra_text"))
    processor.check_rows(rows)
    processor.check_completions(rows)
    logger.info("Extra text: %d posts, each with a phrase of its own as target and a borrowed picture.", len(rows))
    return rows


def check_reporting(report_to: Sequence[str]) -> None:
    """Refuse a `--report_to` that is not installed."""
    available = ["none", *get_available_reporting_integrations()]
    if unknown := [name for name in report_to if name not in available]:
        raise UserError(f"--report_to {unknown[0]} is unknown or not installed. Available now: {', '.join(available)}.")
