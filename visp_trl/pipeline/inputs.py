"""Load and check everything that a run will need, before any training starts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from visp_trl import launch
from visp_trl.context.specs import shareable
from visp_trl.data.examples import PAIR
from visp_trl.data.rows import OTHER_TEXTS, Row
from visp_trl.data.splits import Splits, split_rows
from visp_trl.data.task import brings_rows, choose_task, with_bundled_rows
from visp_trl.errors import UserError
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance
from visp_trl.pipeline import checks, idle_settings, task
from visp_trl.pipeline.policies import check_policy, starting_policy
from visp_trl.pipeline.rewards import RewardStage, choose_ranker, load_reward_stage
from visp_trl.pipeline.run_data import (
    load_extra_text,
    load_run_posts,
    recorded_content,
    run_extractors,
    starting_rows,
    with_one_prompt,
)
from visp_trl.pipeline.space import Size, companions_size, size_of
from visp_trl.pipeline.withholding import asked_filter, with_kept_filter
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.reports.independence import check_judge
from visp_trl.scoring.loading import load_existing
from visp_trl.scoring.specs import Spec, option_names, parse_specs
from visp_trl.settings.reward_options import refuse_unknown_rewards
from visp_trl.settings.schema import Settings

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
    checks.check_reporting(settings.report_to)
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
        empty = checks.empty_splits(settings.data, read, rows)
    if not recorded_content(settings, "data"):  # a run that goes on has passed this, on its own rows
        validates = any(stage.metric_for_best_model or stage.eval_steps for stage in (settings.sft, settings.ppo))
        checks.check_splits(empty, validates, settings.report_split)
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
    ranker, companions = _check_given_models(settings, processor, rows, specs, stage)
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
        posts = with_one_prompt(rows, extractors, device, choose_task(settings.task, settings.prompt_template))
    else:
        posts = load_run_posts(settings, rows, extractors, device)
    logger.info("Posts: %s.", ", ".join(f"{len(split)} {name}" for name, split in posts.items()))
    extra = []
    if settings.extra_text and not (settings.sft.skipped or settings.sft_model):
        extra = load_extra_text(settings.extra_text, settings, posts)
        processor.check_targets(extra)
        processor.check_completions(extra)
        logger.info("Extra text: %d posts, each with a phrase of its own as target and a borrowed picture.", len(extra))
    if stage and not unread:
        stage.fill_context(extractors, device)
    return Inputs(settings, posts, stage, processor, extra, size, empty, policy.describe(), unread, ranker)


def _check_given_models(
    settings: Settings,
    processor: PolicyProcessor,
    rows: Sequence[Row],
    specs: Sequence[Sequence[Spec]],
    stage: RewardStage | None,
) -> tuple[list[Spec], int]:
    """Returns the ranker, and the bytes of the models that are saved with the policy."""
    machine = launch.state().device, settings.mixed_precision
    mixes = [load_existing(parsed, *machine) for parsed in specs]
    for mix in mixes:
        checks.try_mix(mix, processor, rows)
    ranking_specs, ranking = (specs[1], mixes[1]) if settings.ranker else (specs[0], mixes[0])
    ranker = choose_ranker(ranking_specs, ranking, processor, rows, is_named=bool(settings.ranker))
    companions = companions_size(ranking, asked_filter(settings))
    learnt = rewards_provenance(mixes)
    if settings.sft_model:
        learnt |= policy_provenance(settings.sft_model)
    if stage:
        learnt |= stage.starting_provenance().as_reward()
    check_judge(
        settings.judge,
        mixes,
        learnt.reward_models,
        settings.reward_options,
        [row | {part: row.get(part) for part in processor.extractors} for row in rows[:2]],
        *machine,
    )
    checks.check_report_models(settings)
    checks.warn_of_learnt([row for row in rows if row["split"] == settings.report_split], learnt, settings.report_split)
    return ranker, companions
