"""Fit a run's settings to its task: what its prompt asks for, and what its table has."""

import logging
from collections.abc import Sequence
from typing import Any

from visp_trl.data.examples import PAIR
from visp_trl.data.prompt_templates import checked_template, template_fields
from visp_trl.data.rows import Row
from visp_trl.data.task import is_sarcasm
from visp_trl.errors import UserError
from visp_trl.pipeline.policies import kept_limits
from visp_trl.pipeline.run_folder import goes_on_from_format_1
from visp_trl.policies.loading import LIMITS, load_processor
from visp_trl.scoring.loading import parse_spec
from visp_trl.settings.schema import PARTS, Settings
from visp_trl.trainers.rl import uses_table_pairs

logger = logging.getLogger(__name__)

NOTHING_HELD_OUT = "every pair trains, since there is no --reward and no reference comment to score the model by."
NAME_A_REWARD = "Name one with --reward: a .py file, a built-in reward, a text classifier or a learnt reward."


def with_prompt(settings: Settings) -> tuple[Settings, list[str]]:
    """The settings with the template that the policy will use, and the columns that it needs."""
    template = None if settings.prompt_template is None else checked_template(settings.prompt_template)
    changes: dict[str, Any] = {}
    if settings.sft_model:
        processor = load_processor(settings.sft_model)
        saved, changes = processor.prompt_template, kept_limits(settings, processor)
        if goes_on_from_format_1(settings):  # it began with the model's limits, whatever it was given
            changes = {name: getattr(processor, name) for name in LIMITS}
        if template not in (None, saved):
            raise UserError(
                f"--sft_model {settings.sft_model} keeps the prompt that it was trained with. Drop --prompt_template, "
                "or start from a base model."
            )
        template = saved
    fields = [name for name in template_fields(template or "") if name not in PARTS]
    changes["prompt_template"] = template
    if template is not None and settings.written_set != "none":
        logger.info("The package's comments and ratings are for its own prompt, so this task goes without them.")
        changes["written_set"] = "none"
        if any(parse_spec(spec).uses_own_reader for spec in settings.ranker):
            changes["ranker"] = []
    return settings.model_copy(update=changes), fields


def fitted_to(rows: Sequence[Row], settings: Settings) -> Settings:
    """Without the stages, terms and rewards that these rows and this prompt give no meaning."""
    on_pairs = learns_from_pairs(rows, settings)
    if on_pairs:
        _check_pairs(rows)
    if not has_comments(rows, settings):
        settings = _without_comments(settings, rows)
    if settings.prompt_template is None and not any(row.get("target") for row in rows):
        logger.info("The posts have no `target`, so the model comments on the picture.")
    if settings.algorithm == "dpo" and not (on_pairs or settings.reward or settings.ppo.skipped):
        raise UserError(f"DPO needs the columns `chosen` and `rejected`, or a reward. {NAME_A_REWARD}")
    if "reward" not in settings.model_fields_set and not settings.reward_data:
        settings = _without_unasked_rewards(settings, on_pairs)
    return settings if settings.reward else _without_reward(settings)


def adds_scenes(settings: Settings) -> bool:
    return settings.written_set == "scenes" and not settings.own_comments


def has_comments(rows: Sequence[Row], settings: Settings) -> bool:
    return "text" in rows[0] or adds_scenes(settings)


def has_nothing_to_score(rows: Sequence[Row], settings: Settings) -> bool:
    """Whether the rows are unsplit pairs, of which none need be held out."""
    return not (settings.reward or {"text", "split"} & rows[0].keys()) and learns_from_pairs(rows, settings)


def learns_from_pairs(rows: Sequence[Row], settings: Settings) -> bool:
    """It refuses what the algorithm could not learn from."""
    return not settings.ppo.skipped and uses_table_pairs(settings.algorithm, settings.ppo.k, list(rows))


def _check_pairs(rows: Sequence[Row]) -> None:
    if odd := [row["id"] for row in rows if not all(isinstance(row[name], str) for name in PAIR)]:
        raise UserError(f"`chosen` and `rejected` must be plain text, and are not in post {', '.join(odd[:10])}.")


def _without_comments(settings: Settings, rows: Sequence[Row]) -> Settings:
    asked = {
        "--controls": settings.controls and not settings.sft_model,
        "--extra_text": settings.extra_text,
        "--ppo_metric_for_best_model loss": settings.ppo.metric_for_best_model == "loss",
        f"A run with no {settings.algorithm.upper()} step": settings.ppo.skipped,
    }
    if flag := next((name for name, is_asked in asked.items() if is_asked), None):
        raise UserError(
            f"{flag} needs reference comments, and {settings.data} has no `text`. Add that column (--columns "
            "text=NAME maps one), or change that setting."
        )
    logger.info(
        "The posts have no comments (no `text` among %s), so SFT, the CE term and reference metrics are left out.",
        ", ".join(dict.fromkeys(name for row in rows for name in row)),
    )
    sft = settings.sft.model_copy(update={"max_steps": 0, "eval_steps": None, "metric_for_best_model": None})
    return settings.model_copy(update={"sft": sft, "ppo": settings.ppo.model_copy(update={"ce_weight": 0.0})})


def _without_unasked_rewards(settings: Settings, on_pairs: bool) -> Settings:
    """The default rewards, and a preset's, are for sampled sarcastic comments."""
    if not (own := [spec for spec in map(parse_spec, settings.reward) if spec.is_trained_by_run]):
        return settings
    if is_sarcasm(settings.prompt_template) and not on_pairs:
        return settings
    if not (on_pairs or settings.ppo.skipped):
        raise UserError(
            f"Your --prompt_template does not ask for sarcasm, and no reward is named: the default, `{own[0].name}`, "
            f"pays for sarcasm. {NAME_A_REWARD} For SFT alone, pass --ppo_max_steps 0. For a recipe that brings its "
            "own reward, pass --reward with nothing after it."
        )
    return settings.model_copy(update={"reward": []})


def _without_reward(settings: Settings) -> Settings:
    if "strength" in settings.controls and not settings.sft_model:
        raise UserError(f"--controls strength labels each comment by the first reward. {NAME_A_REWARD}")
    if settings.ppo.metric_for_best_model == "reward" and not settings.ppo.skipped:
        raise UserError(f"--ppo_metric_for_best_model reward needs a reward. {NAME_A_REWARD}")
    changes: dict[str, Any] = {}
    if not settings.ranker and settings.decoding == "sample" and settings.k > 1:
        logger.info("With no --reward or --ranker to choose among comments, the model will write one at a time.")
        changes["k"] = 1
    return settings.model_copy(update=changes)
