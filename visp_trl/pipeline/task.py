"""Fit a run's settings to its task: what its prompt asks for, and what its table has."""

import logging
from collections.abc import Sequence
from typing import Any

from visp_trl.data.messages import OWN_PROMPT, has_prompts, is_chat
from visp_trl.data.prompt_templates import checked_template, refuse_unread_prompts
from visp_trl.data.rows import PAIR, Row
from visp_trl.data.task import DEFAULT_TASK, Chat, Task, brings_rows, choose_task, load_task
from visp_trl.errors import UserError
from visp_trl.pipeline.run_record import settings_so_far, unheeded_so_far
from visp_trl.policies.loading import LIMITS, load_processor
from visp_trl.scoring.specs import parse_specs
from visp_trl.settings.schema import Settings
from visp_trl.trainers.rollout import uses_table_pairs

logger = logging.getLogger(__name__)

NEEDS_A_VLM = "`reader` and the described scenes need a vision-language model. Give a --policy_model."
NAME_A_REWARD = "Name one with --reward: a .py file, a built-in reward, a text classifier or a learnt reward."


def with_task(settings: Settings) -> tuple[Settings, Task]:
    """Choose the run's task, and give the settings its prompt template and its data."""
    if settings.task and not (settings.prompt_template is not None or settings.sft_model):
        settings = settings.model_copy(update={"prompt_template": load_task(settings.task).default_template})
    template = None if settings.prompt_template is None else checked_template(settings.prompt_template)
    settings = settings.model_copy(update={"prompt_template": template})
    if settings.sft_model:
        settings, task = _as_in_sft_model(settings, settings.sft_model)
    else:
        task = choose_task(settings.task, settings.prompt_template)
    changes: dict[str, Any] = {"data": settings.data or task.default_data}
    if settings.written_set != "none" and (settings.prompt_template is not None or not task.bundled_data):
        logger.info("The package's comments and ratings are for its own prompt, so this task goes without them.")
        changes["written_set"] = "none"
        if any(spec.learns_from_bundled_data for spec in parse_specs(settings.ranker)):
            changes["ranker"] = []
    return settings.model_copy(update=changes), task


def with_table_prompts(rows: Sequence[Row], settings: Settings, task: Task) -> tuple[Settings, Task]:
    """Give a run with no template its table's own prompts, if there are any. Takes what `with_task` returns."""
    is_added_task = task.name not in (DEFAULT_TASK, Task.name, Chat.name)
    so_far = settings_so_far(settings)
    # Earlier releases ignored a `prompt` column, and a run of theirs goes on as it began.
    began_without = bool(so_far) and OWN_PROMPT not in (so_far.get("prompt_template") or "")
    if not has_prompts(rows) or is_added_task or began_without:
        return settings, task
    if settings.prompt_template is None and not settings.sft_model:
        name = settings.task or (Chat.name if is_chat(rows[0]) else None)
        settings, task = with_task(settings.model_copy(update={"task": name, "prompt_template": OWN_PROMPT}))
    refuse_unread_prompts(rows, settings.prompt_template)
    has_system = [is_chat(row) and row["prompt"][0]["role"] == "system" for row in rows]
    if settings.system_prompt and not settings.sft_model and all(has_system):
        raise UserError(
            "--system_prompt would have no effect: every row has a system message, and keeps it. Drop one or the other."
        )
    return settings, task


def _as_in_sft_model(settings: Settings, sft_model: str) -> tuple[Settings, Task]:
    processor = load_processor(sft_model)
    changed = settings.given.keys() - unheeded_so_far(settings)
    limits = {name: getattr(processor, name) for name in LIMITS if name not in changed}  # they replace a preset's
    if settings.prompt_template not in (None, processor.prompt_template):
        raise UserError(
            f"--sft_model {sft_model} keeps the prompt that it was trained with. Drop --prompt_template, "
            "or start from a base model."
        )
    if settings.task not in (None, processor.task.name):
        raise UserError(
            f"--sft_model {sft_model} keeps its task, `{processor.task.name}`. Drop --task, or start from a base model."
        )
    kept = {"prompt_template": processor.prompt_template, "task": settings.task or processor.task_name}
    return settings.model_copy(update=limits | kept), processor.task


def fitted_to(rows: Sequence[Row], settings: Settings, task: Task) -> Settings:
    """Drop the stages, loss terms and rewards to which these rows and this prompt give no meaning."""
    on_pairs = learns_from_pairs(rows, settings)
    if on_pairs and (odd := [row["id"] for row in rows if not all(isinstance(row[name], str) for name in PAIR)]):
        raise UserError(f"`chosen` and `rejected` must be plain text, and are not in row {', '.join(odd[:10])}.")
    if not has_references(rows, settings):
        settings = _without_references(settings, rows)
    if settings.prompt_template is None and not any(row.get("target") for row in rows):
        logger.info("The posts have no `target`, so the model comments on the picture.")
    if settings.rl_algorithm.takes_pairs and not (on_pairs or settings.has_reward or settings.ppo.skipped):
        raise UserError(
            f"{settings.rl_algorithm.title} needs the columns `chosen` and `rejected`, or a reward. {NAME_A_REWARD}"
        )
    if "reward" not in settings.model_fields_set and not settings.reward_data:
        settings = _with_default_rewards(settings, task, on_pairs)
    return settings if settings.reward else _without_reward(settings)


def has_references(rows: Sequence[Row], settings: Settings) -> bool:
    """Whether the run has reference completions, from its table or from the task."""
    return "text" in rows[0] or brings_rows(settings)


def has_nothing_to_score(rows: Sequence[Row], settings: Settings) -> bool:
    """Whether the rows are unsplit pairs, of which none need be held out."""
    return not (settings.has_reward or {"text", "split"} & rows[0].keys()) and learns_from_pairs(rows, settings)


def learns_from_pairs(rows: Sequence[Row], settings: Settings) -> bool:
    """Whether the RL stage trains on the table's own pairs. Refuses rows that the algorithm cannot learn from."""
    return not settings.ppo.skipped and uses_table_pairs(settings.algorithm, settings.ppo.k, list(rows))


def _without_references(settings: Settings, rows: Sequence[Row]) -> Settings:
    asked = {
        "--controls": settings.controls and not settings.sft_model,
        "--extra_text": settings.extra_text,
        "--ppo_metric_for_best_model loss": settings.ppo.metric_for_best_model == "loss",
        f"A run with no {settings.rl_algorithm.title} step": settings.ppo.skipped,
    }
    if flag := next((name for name, is_asked in asked.items() if is_asked), None):
        raise UserError(
            f"{flag} needs reference completions, and {settings.data} has no `text`. Add that column (--columns "
            "text=NAME maps one), or change that setting."
        )
    logger.info(
        "The rows have no references (no `text` among %s), so SFT, the CE term and reference metrics are left out.",
        ", ".join(dict.fromkeys(name for row in rows for name in row)),
    )
    sft = settings.sft.model_copy(update={"max_steps": 0, "eval_steps": None, "metric_for_best_model": None})
    return settings.model_copy(update={"sft": sft, "ppo": settings.ppo.model_copy(update={"ce_weight": 0.0})})


def _with_default_rewards(settings: Settings, task: Task, on_pairs: bool) -> Settings:
    """Choose the rewards of a run that names none. The settings' and a preset's are for the default task."""
    if task.default_rewards and task.name != DEFAULT_TASK and not on_pairs:
        return settings.model_copy(update={"reward": list(task.default_rewards)})
    if not (presets := [spec for spec in parse_specs(settings.reward) if spec.trains]):
        return settings
    if task.name == DEFAULT_TASK and not on_pairs:
        return settings
    if not (on_pairs or settings.ppo.skipped):
        asker = (
            "table" if settings.prompt_template == OWN_PROMPT else "--task" if settings.task else "--prompt_template"
        )
        raise UserError(
            f"Your {asker} does not ask for {DEFAULT_TASK}, and no reward "
            f"is named: the default, `{presets[0].name}`, pays for {DEFAULT_TASK}. {NAME_A_REWARD} For SFT alone, pass "
            "--ppo_max_steps 0. For a recipe that brings its own reward, pass --reward with nothing after it."
        )
    return settings.model_copy(update={"reward": []})


def _without_reward(settings: Settings) -> Settings:
    if "strength" in settings.controls and not settings.sft_model:
        raise UserError(f"--controls strength labels each completion by the first reward. {NAME_A_REWARD}")
    if settings.ranker or settings.decoding != "sample" or settings.k == 1:
        return settings
    logger.info("With no --reward or --ranker to rank completions, the model will generate one at a time.")
    return settings.model_copy(update={"k": 1})
