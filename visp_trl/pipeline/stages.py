"""The three training stages. Each resumes from its last checkpoint, and is skipped once finished."""

import gc
import logging
import multiprocessing
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, get_args

from transformers import TrainerCallback

from visp_trl import launch
from visp_trl.data.controls import control_column, with_lengths, with_strengths
from visp_trl.data.leaks.left_out import drawn
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.generation.completions import completions_per_row
from visp_trl.jobs.recipes import announce, is_rehearsal
from visp_trl.models.sharing_scope import sharing_weights
from visp_trl.pipeline import recipe
from visp_trl.pipeline.policies import peft_config, policy_after_sft, starting_policy
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run import Run
from visp_trl.pipeline.run_folder import is_finished
from visp_trl.pipeline.stage_runner import Config, record_policy, run_stage, trainer_config, trainer_datasets
from visp_trl.pipeline.task import learns_from_pairs
from visp_trl.scoring.reward import RewardFunction, TrainingTime
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.trainers.aux_losses import AuxLoss
from visp_trl.trainers.rl import PPOTrainer
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.sft import SFTConfig, SFTTrainer

logger = logging.getLogger(__name__)
# Extra text is several times the size of the table, whose targets and images are the real ones.
ROW_REPEATS_BESIDE_EXTRA_TEXT = 2


def train_reward(run: Run, when: TrainingTime | None = None) -> None:
    """Train the reward model that `--reward` or `--ranker` asks the run for, if any, into `reward/`.

    Args:
        run: From `open_run`.
        when: "before_sft" trains a reward such as `dip`, and "after_sft" one such as `reader`, which is built on the
            fine-tuned policy. By default either is trained as soon as it can be: now, or when `train_sft` ends.
    """
    if when not in (None, *get_args(TrainingTime)):
        raise UserError(f'`train_reward` takes "before_sft" or "after_sft", not {when!r}.')
    stage = run.inputs.reward_stage
    if not stage or when not in (None, stage.time) or is_rehearsal():
        return
    run.reward_awaits_sft = stage.time == "after_sft" and not _is_past_sft(run)
    if not run.reward_awaits_sft:
        gc.collect()  # SFT's trainer is full of cycles, and holds gigabytes
        stage.train(run.inputs.processor, run.uploader)
    elif when:
        raise UserError("This reward is built on SFT's policy. Call `train_sft` first, or pass --sft_max_steps 0.")


def train_sft(
    run: Run, *, callbacks: Sequence[TrainerCallback] = (), trainer_class: type[SFTTrainer] = SFTTrainer
) -> SFTTrainer | None:
    """Fine-tune the policy on the reference completions, into `sft/`, unless the settings skip that.

    Args:
        run: The open run, from `open_run`.
        callbacks: Transformers' callbacks, for the trainer.
        trainer_class: A subclass of `SFTTrainer`, to train with.

    Returns:
        The trainer, or None if the stage is skipped or was finished already.
    """
    announce("sft", run, callbacks=callbacks, trainer_class=trainer_class)
    settings, folder = run.settings, run.folder / "sft"
    rewards = [*settings.reward, *run.extra_rewards] if settings.sft.is_chosen_by_reward else []

    def build() -> SFTTrainer:
        logger.info("Supervised fine-tuning.")
        reward = rewards_of_run(rewards, settings) if rewards else None
        options = _trainer_options("sft", _sft_examples(run), reward, callbacks, run)
        return trainer_class(starting_policy(settings)[0], _config(SFTConfig, "sft", reward, run), **options)

    trainer = None
    if not (settings.sft.skipped or settings.sft_model):
        _check_trainer("sft", trainer_class, SFTTrainer, callbacks, run)
        record = partial(record_policy, folder, "sft", run.inputs, rewards or None)
        trainer = run_stage(folder, build, record, settings, run.uploader)
    if run.reward_awaits_sft:
        train_reward(run, "after_sft")
    return trainer


def train_ppo(
    run: Run,
    rewards: Sequence[str | RewardFunction] | RewardFunction | None = None,
    aux_losses: Sequence[AuxLoss] = (),
    *,
    callbacks: Sequence[TrainerCallback] = (),
    trainer_class: type[PPOTrainer] = PPOTrainer,
) -> PPOTrainer | None:
    """Run the RL stage with the settings' `algorithm`, into `ppo/`, unless the settings skip that.

    Args:
        run: The open run, whose SFT and reward models are trained. What `open_run` was given joins the next two.
        rewards: SPECs, and functions in TRL's convention, in place of `--reward`.
        aux_losses: Losses that join `--aux_loss`.
        callbacks: Transformers' callbacks, for the trainer.
        trainer_class: A subclass of `PPOTrainer`, to train with.

    Returns:
        The trainer, or None if the stage is skipped or was finished already.
    """
    settings, inputs, folder = run.settings, run.inputs, run.folder / "ppo"
    all_rewards = [*recipe.listed_rewards(settings.reward if rewards is None else rewards), *run.extra_rewards]
    losses = [*run.extra_losses, *recipe.listed_losses(aux_losses)]
    announce("ppo", run, rewards=all_rewards)
    if settings.ppo.skipped:
        recipe.refuse_unused(all_rewards, losses, settings)
        return None
    run.recipe_rewards = None if all_rewards == settings.reward else all_rewards
    if not (all_rewards or learns_from_pairs(run.inputs.splits.train, settings)):
        raise UserError("`train_ppo` needs a reward: a function, or a SPEC as --reward takes.")
    if not _is_past_sft(run):
        raise UserError("The RL stage starts from SFT's policy. Call `train_sft` first, or pass --sft_max_steps 0.")
    described = recipe.describe(run.recipe_rewards or [], losses, settings) | run.code_at_opening
    recipe.refuse_lacking(described, settings)
    if launch.state().is_main_process:
        recipe.record_recipe(described, settings)
    _check_trainer("ppo", trainer_class, PPOTrainer, callbacks, run)

    def build() -> PPOTrainer:
        if learns_from_pairs(inputs.splits.train, settings):
            logger.info("%s on the table's own pairs.", settings.rl_algorithm.title)
        else:
            logger.info("%s against %s.", settings.rl_algorithm.title, " + ".join(recipe.reward_names(all_rewards)))
        recipe.check_best_metric("ppo", all_rewards, inputs)
        examples = _rl_examples(run)
        with sharing_weights() if settings.use_peft else nullcontext():
            policy = policy_after_sft(settings).to(launch.state().device)
            reward = rewards_of_run(inputs.specs.reward if run.recipe_rewards is None else all_rewards, settings)
        if run.recipe_rewards:
            recipe.check_independence(reward, settings)
        return trainer_class(
            policy,
            _config(PPOConfig, "ppo", reward, run, algorithm=settings.algorithm),
            aux_losses=[*run.aux_losses, *losses],
            samples_file=run.folder / "samples.jsonl",
            **_trainer_options("ppo", examples, reward if all_rewards else None, callbacks, run),
        )

    record = partial(record_policy, folder, "ppo", inputs, run.recipe_rewards)
    return run_stage(folder, build, record, settings, run.uploader)


def _check_trainer(stage: str, given: type, ours: type, callbacks: Sequence[TrainerCallback], run: Run) -> None:
    if not (isinstance(given, type) and issubclass(given, ours)):
        raise UserError(f"`trainer_class` of `train_{stage}` must be a subclass of `visp_trl.{ours.__name__}`.")
    if not isinstance(callbacks, Sequence):
        raise UserError("`callbacks` takes a list of Transformers' `TrainerCallback`s.")
    if launch.state().is_main_process:
        recipe.record_trainer(stage, given, callbacks, run.settings)


def _is_past_sft(run: Run) -> bool:
    needs_none = run.settings.sft.skipped or run.settings.sft_model
    return bool(needs_none or is_finished(run.folder / "sft") or (run.folder / "model").exists())


def _config(config_class: type[Config], stage: str, reward: WeightedSum | None, run: Run, **more: Any) -> Config:
    settings, workers = run.settings, run.settings.dataloader_num_workers
    if workers is None:
        # On a CPU, workers would take the cores that training needs. Unless forked, they would run a script again.
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        workers = 2 if launch.state().device.type == "cuda" and method == "fork" else 0
    more |= {"ce_reduction": settings.ce_reduction, "dataloader_num_workers": workers}
    for part in reward.rewards if reward else ():
        if getattr(settings, stage).metric_for_best_model == f"reward/{part.name}":
            more["greater_is_better"] = part.weight >= 0  # a penalty is best when it is low
    return trainer_config(config_class, getattr(settings, stage), settings, run.folder / stage, **more)


def _trainer_options(
    stage: str, examples: list[Row], reward: WeightedSum | None, callbacks: Sequence[TrainerCallback], run: Run
) -> dict[str, Any]:
    """Return the keywords that the trainers of both stages take."""
    validation = drawn(run.inputs.splits.validation, run.settings.validation_posts, run.settings.seed)
    datasets = trainer_datasets({"train": examples, "validation": validation})
    return datasets | {
        "processing_class": run.inputs.processor,
        "peft_config": peft_config(run.settings),
        "callbacks": list(callbacks),
        "reward": reward,
        "ranker": _ranker(run) if getattr(run.settings, stage).is_chosen_by_reward else None,
    }


def _ranker(run: Run) -> WeightedSum | None:
    """Load the model's ranker, if its decoding gives several completions to choose among."""
    has_choice = run.inputs.ranker and completions_per_row(run.inputs.processor.decoding) > 1
    return rewards_of_run(run.inputs.ranker, run.settings) if has_choice else None


def _sft_examples(run: Run) -> list[Row]:
    """Return the rows that SFT trains on: those with a reference, and any extra text, labelled for the controls."""
    rows = _with_controls([row for row in run.inputs.splits.train if row.get("text")], run)
    if not run.inputs.extra_rows:
        return rows
    return rows * ROW_REPEATS_BESIDE_EXTRA_TEXT + _with_controls(run.inputs.extra_rows, run)


def _rl_examples(run: Run) -> list[Row]:
    """Return the rows of the RL stage. None asks for a mild completion, which the reward would teach to ignore."""
    strength = control_column("strength")
    rows = _with_controls(run.inputs.splits.train, run)
    return [row | {strength: "any"} if row.get(strength) == "mild" else row for row in rows]


def _with_controls(rows: list[Row], run: Run) -> list[Row]:
    settings, processor = run.settings, run.inputs.processor
    if not all(row.get("text") for row in rows):
        return rows
    if "strength" in processor.controls and settings.reward:
        texts = [row["text"] for row in rows]
        ids = processor.tokenize_completions(texts)
        prompts = [processor.reward_prompt(row) for row in rows]
        first = rewards_of_run(run.inputs.specs.reward[:1], settings)
        rows = with_strengths(rows, first.score(rows, prompts, texts, ids).total)
    return with_lengths(rows, settings.seed) if "length" in processor.controls else rows
