"""Load and check everything that a run will need, before any training starts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.integrations import get_available_reporting_integrations

from visp_trl import launch
from visp_trl.context.specs import shareable
from visp_trl.data.examples import PAIR
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.data.splits import Splits, split_rows
from visp_trl.data.task import brings_rows, with_bundled_rows
from visp_trl.errors import UserError
from visp_trl.jobs.disk_space import Size, size_of
from visp_trl.models.embedders import ImageTextEmbedder, SentenceEmbedder
from visp_trl.pipeline import idle_settings, task
from visp_trl.pipeline.policies import check_policy, starting_policy, with_kept_filter
from visp_trl.pipeline.rewards import (
    RewardStage,
    check_given_models,
    load_reward_stage,
)
from visp_trl.pipeline.run_data import (
    check_splits,
    empty_splits,
    load_run_posts,
    run_extractors,
    starting_rows,
    with_one_prompt,
)
from visp_trl.pipeline.run_folder import recorded_content
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.builtin.classifier import ToxicityClassifier
from visp_trl.scoring.specs import Spec, option_names, parse_specs
from visp_trl.settings.reward_options import refuse_unknown_rewards
from visp_trl.settings.schema import Settings, Source

logger = logging.getLogger(__name__)


@dataclass
class Inputs:
    settings: Settings
    """Without what the task has no use for."""
    posts: Splits
    reward_stage: RewardStage | None
    """With its data; None if the run trains no reward."""
    processor: PolicyProcessor
    extra_posts: list[Row]
    policy_size: Size
    why_empty: dict[str, str]
    """For each split that has no post."""
    policy_name: str
    unread: int
    """Posts whose prompts still lack what is read from the picture. Only a dry run leaves any."""
    ranker: list[Spec]
    """The rewards that rank the model's completions; there may be none."""

    @property
    def data(self) -> dict[str, Any]:
        """The splits of each data flag, or None."""
        extra = {"train": self.extra_posts} if self.extra_posts else None
        of_reward = {self.reward_stage.data_flag: self.reward_stage.data} if self.reward_stage else {}
        return {"data": self.posts, "reward_data": None, "extra_text": extra} | of_reward


def load_inputs(settings: Settings, reads_every_picture: bool = True) -> Inputs:
    check_reporting(settings.report_to)
    refuse_unknown_rewards(
        settings.reward_options,
        option_names(parse_specs(settings.reward), parse_specs(settings.ranker), judge=settings.judge),
    )
    asked = settings
    settings, run_task = task.with_task(settings)
    settings = with_kept_filter(settings)
    read = starting_rows(settings)
    settings = task.fitted_to(read, settings, run_task)
    table = idle_settings.Table(
        task.has_comments(read, settings),
        task.learns_from_pairs(read, settings),
        has_held_out=not task.has_nothing_to_score(read, settings),
    )
    idle_settings.refuse_idle(asked, (settings, idle_settings.idle_in_run(settings, table)))
    if not table.has_held_out:
        rows = [row | {"split": "train"} for row in read]
        empty = dict.fromkeys(("validation", "test"), task.NOTHING_HELD_OUT)
    else:
        rows = split_rows(read, settings.seed, may_lose_most=bool(recorded_content(settings, "data")))
        empty = empty_splits(settings.data, read, rows)
    if not recorded_content(settings, "data"):  # a run that goes on has passed this, on its own rows
        validates = any(stage.metric_for_best_model or stage.eval_steps for stage in (settings.sft, settings.ppo))
        check_splits(empty, validates, settings.report_split)
    specs = [parse_specs(texts, settings.reward_options) for texts in (settings.reward, settings.ranker)]
    table_rows, rows = rows, with_bundled_rows(rows, settings)
    stage = load_reward_stage([*specs[0], *specs[1]], settings, table_rows, rows)

    policy, processor = starting_policy(settings)
    logger.info("Policy: %s.", policy.describe())
    check_policy(settings, policy, processor)
    processor.needs_target &= all(row.get("target") for row in rows)
    processor.check_targets(rows)
    # A test post's comment is only compared as text.
    learnt_from = ("text", OTHER_TEXTS, *(PAIR if table.has_pairs else ()))
    processor.check_completions([row for row in rows if row["split"] != "test"], learnt_from)
    if brings_rows(settings) and not processor.reads_descriptions:
        raise UserError(task.NEEDS_A_VLM)
    if stage:
        stage.check_policy(processor, rows)
    ranker, companions = check_given_models(settings, processor, rows, specs, stage)
    check_report_models(settings)
    size = size_of(policy)._replace(companions=companions)

    if settings.sft_model:
        saved = processor.extractors.items()
        extractors = {part: getattr(settings, f"{part}_extractor") or shareable(spec) for part, spec in saved}
    else:
        extractors = run_extractors(settings, list(processor.extractors), read)
    processor.extractors = {part: shareable(spec) for part, spec in extractors.items()}
    unread = 0 if reads_every_picture else sum(any(row.get(part) is None for part in extractors) for row in rows)
    device = launch.state().device
    if unread:
        posts = with_one_prompt(rows, extractors, device, run_task)
    else:
        posts = load_run_posts(settings, rows, extractors, device, run_task)
    logger.info("Posts: %s.", ", ".join(f"{len(split)} {name}" for name, split in posts.items()))
    extra = []
    if settings.extra_text and not (settings.sft.skipped or settings.sft_model):
        extra = run_task.extra_rows(settings, posts, recorded_content(settings, "extra_text"))
        processor.check_targets(extra)
        processor.check_completions(extra)
        logger.info("Extra text: %d posts, each with a phrase of its own as target and a borrowed picture.", len(extra))
    if stage and not unread:
        stage.fill_context(extractors, device)
    return Inputs(settings, posts, stage, processor, extra, size, empty, policy.describe(), unread, ranker)


def check_reporting(report_to: Sequence[str]) -> None:
    available = ["none", *get_available_reporting_integrations()]
    if unknown := [name for name in report_to if name not in available]:
        raise UserError(f"--report_to {unknown[0]} is unknown or not installed. Available now: {', '.join(available)}.")


def check_report_models(settings: Settings) -> None:
    """A report goes without a default model that does not load, but not without one that the user named."""
    loaders: dict[str, tuple[str, Any]] = {
        "sentence_model": ("sent_bert", SentenceEmbedder),
        "incongruity_model": ("incongruity", ImageTextEmbedder),
        "toxicity_model": ("toxicity", ToxicityClassifier),
    }
    for name, (metric, load) in loaders.items():
        if settings.given.get(name, 0) > Source.STORED and metric not in settings.skip_metrics:
            try:
                load(getattr(settings, name), torch.device("cpu"), "no")
            except UserError as error:
                raise UserError(f"{error}\nChoose another --{name}, or add {metric} to --skip_metrics.") from None
