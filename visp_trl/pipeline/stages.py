"""The three training stages. Each resumes from its last checkpoint, and is skipped once finished."""

import dataclasses
import gc
import logging
import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from transformers import set_seed

from visp_trl import launch
from visp_trl.data.leaks.left_out import drawn
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.hub.upload import Uploader
from visp_trl.pipeline import recipe
from visp_trl.pipeline.examples import ppo_examples, sft_examples
from visp_trl.pipeline.policies import peft_config, policy_after_sft, starting_policy
from visp_trl.pipeline.records import record_policy
from visp_trl.pipeline.rewards import rewards_of_run
from visp_trl.pipeline.run import Run
from visp_trl.pipeline.run_folder import RESULT, has_work, is_finished
from visp_trl.pipeline.task import learns_from_pairs
from visp_trl.reports.independence import check_judge
from visp_trl.scoring.reward import RewardFunction, TrainingTime
from visp_trl.settings.schema import RunSettings, Settings, Stage
from visp_trl.storage import STAMP, write_json
from visp_trl.trainers import checkpoints
from visp_trl.trainers.aux_losses import AuxLoss
from visp_trl.trainers.base import BaseTrainer
from visp_trl.trainers.callbacks import MetricsLog
from visp_trl.trainers.rl import PPOTrainer
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.sft import SFTConfig, SFTTrainer

logger = logging.getLogger(__name__)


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
    if not stage or when not in (None, stage.time):
        return
    run.reward_awaits_sft = stage.time == "after_sft" and not _is_past_sft(run)
    if not run.reward_awaits_sft:
        stage.train(run.inputs.processor, run.uploader)
    elif when:
        raise UserError("This reward is built on SFT's policy. Call `train_sft` first, or pass --sft_max_steps 0.")


def train_sft(run: Run) -> None:
    """Fine-tune the policy on the references, into `sft/`, unless the settings skip that."""
    settings, inputs, folder = run.settings, run.inputs, run.folder / "sft"

    def build() -> SFTTrainer:
        logger.info("Supervised fine-tuning.")
        examples = sft_examples(settings, inputs)
        return SFTTrainer(
            starting_policy(settings)[0],
            trainer_config(SFTConfig, settings.sft, settings, folder, **_policy_options(settings)),
            processing_class=inputs.processor,
            peft_config=peft_config(settings),
            **_policy_datasets(examples, run),
        )

    if not (settings.sft.skipped or settings.sft_model):
        _run_policy_stage(run, folder, build)
    if run.reward_awaits_sft:
        train_reward(run, "after_sft")


def train_ppo(
    run: Run, rewards: Sequence[str | RewardFunction] | RewardFunction | None = None, aux_losses: Sequence[AuxLoss] = ()
) -> None:
    """Improve the policy with PPO, into `ppo/`, unless the settings skip that.

    `rewards` are SPECs and functions in TRL's convention, by default `--reward`. `aux_losses` join the settings' own.
    What `open_run` was given joins both.
    """
    settings, inputs, folder, sft = run.settings, run.inputs, run.folder / "ppo", run.folder / "sft"
    mixed = [*recipe.listed_rewards(settings.reward if rewards is None else rewards), *run.extra_rewards]
    losses = [*run.extra_losses, *recipe.listed_losses(aux_losses)]
    if settings.ppo.skipped:
        recipe.refuse_unused(mixed, losses, settings)
        return
    run.own_rewards = None if mixed == settings.reward else mixed
    if not (mixed or learns_from_pairs(run.inputs.posts["train"], settings)):
        raise UserError("`train_ppo` needs a reward: a function, or a SPEC as --reward takes.")
    if not _is_past_sft(run):
        raise UserError("PPO starts from SFT's policy. Call `train_sft` first, or pass --sft_max_steps 0.")
    described = recipe.describe(run.own_rewards or [], losses, settings) | run.code_at_opening
    recipe.refuse_lacking(described, settings)
    if launch.state().is_main_process:
        recipe.record_recipe(described, settings)

    def build() -> PPOTrainer:
        if learns_from_pairs(inputs.posts["train"], settings):
            logger.info("%s on the table's own pairs.", settings.rl_algorithm.title)
        else:
            logger.info("%s against %s.", settings.rl_algorithm.title, " + ".join(recipe.reward_names(mixed)))
        examples = ppo_examples(settings, inputs)
        policy = policy_after_sft(settings, sft) if is_finished(sft) else starting_policy(settings)[0]
        reward = rewards_of_run(mixed, run.folder, settings.mixed_precision, settings.reward_options)
        if run.own_rewards:
            machine = launch.state().device, settings.mixed_precision
            check_judge(settings.judge, [reward], (), settings.reward_options, (), *machine)
        return PPOTrainer(
            policy,
            trainer_config(
                PPOConfig, settings.ppo, settings, folder, algorithm=settings.algorithm, **_policy_options(settings)
            ),
            reward=reward if mixed else None,
            aux_losses=[*run.aux_losses, *losses],
            processing_class=inputs.processor,
            peft_config=peft_config(settings),
            samples_file=run.folder / "samples.jsonl",
            **_policy_datasets(examples, run),
        )

    _run_policy_stage(run, folder, build)


def trainer_config(
    config_class: Any, stage: Stage, run: RunSettings, folder: Path, unused: set[str] | None = None, **more: Any
) -> Any:
    """Every setting of the stage but the `unused` must be a field of the config."""
    values = stage.model_dump(exclude=unused) | more
    if unknown := values.keys() - {field.name for field in dataclasses.fields(config_class)}:
        raise TypeError(f"{config_class.__name__} has no field for the setting {', '.join(sorted(unknown))}.")
    if metric := values["metric_for_best_model"]:
        values |= {
            "load_best_model_at_end": True,
            "greater_is_better": metric != "loss",
            "eval_steps": stage.save_steps,
        }
    return config_class(
        **values,
        output_dir=str(folder),
        seed=run.seed,
        activation_checkpointing=run.gradient_checkpointing,
        eval_strategy="steps" if values["eval_steps"] else "no",
        per_device_eval_batch_size=stage.per_device_train_batch_size,
        logging_first_step=True,
        bf16=run.mixed_precision == "bf16",
        fp16=run.mixed_precision == "fp16",
        use_cpu=launch.state().device.type == "cpu",
        report_to=[name for name in run.report_to if name != "none"],
        run_name=f"{folder.parent.absolute().name}-{folder.name}",
        disable_tqdm=False,
    )


def _policy_options(settings: Settings) -> dict[str, Any]:
    workers = settings.dataloader_num_workers
    if workers is None:
        # On a CPU, workers would take the cores that training needs. Unless forked, they would run a script again.
        method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        workers = 2 if launch.state().device.type == "cuda" and method == "fork" else 0
    return {"ce_reduction": settings.ce_reduction, "dataloader_num_workers": workers}


def trainer_datasets(splits: Mapping[str, Sequence[Row]]) -> dict[str, Any]:
    """A trainer's two dataset keywords."""
    return {
        "train_dataset": splits["train"],
        "eval_dataset": splits["validation"] if len(splits["validation"]) else None,
    }


def _policy_datasets(examples: list[Row], run: Run) -> dict[str, Any]:
    validation = drawn(list(run.inputs.posts["validation"]), run.settings.validation_posts, run.settings.seed)
    return trainer_datasets({"train": examples, "validation": validation})


def _run_policy_stage(run: Run, folder: Path, build: Callable[[], BaseTrainer]) -> None:
    def record() -> None:
        record_policy(folder, folder.name, run.settings, run.inputs, run.own_rewards if folder.name == "ppo" else None)

    run_stage(folder, build, record, run.settings, run.uploader)


def _is_past_sft(run: Run) -> bool:
    needs_none = run.settings.sft.skipped or run.settings.sft_model
    return bool(needs_none or is_finished(run.folder / "sft") or (run.folder / "model").exists())


def is_done(folder: Path) -> bool:
    """Whether the stage in this folder needs no more training. If so, it says why."""
    if is_finished(folder):
        logger.info("%s is finished already.", folder)
    elif (folder.parent / "model").exists() and not has_work(folder):
        logger.info("%s is not trained again, since the run has its model.", folder)
    else:
        return False
    return True


def run_stage(
    folder: Path,
    build: Callable[[], BaseTrainer],
    record: Callable[[], None],
    settings: RunSettings,
    uploader: Uploader | None,
) -> None:
    """Train, resume or skip one stage with the trainer that `build` makes.

    `record` notes in the folder what the stage has learnt from.
    """
    if is_done(folder):
        if is_finished(folder) and launch.state().is_main_process:
            record()
        return
    started = time.monotonic()
    set_seed(settings.seed)
    trainer = build()
    trainer.add_callback(MetricsLog(folder.parent / "metrics.jsonl", folder.name))
    if uploader:
        trainer.add_callback(uploader.checkpoint_callback(folder.name))
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    validation = trainer.evaluate() if trainer.eval_dataset else {}
    if trainer.is_world_process_zero():
        record()
        if not settings.keep_optimizer_state:
            _drop_what_only_resuming_needs(folder, trainer.args.save_total_limit, trainer.state.best_model_checkpoint)
        checkpoints.flush(folder)
        figures = {key.removeprefix("eval_"): value for key, value in validation.items()}
        result = {
            "steps": trainer.state.global_step,
            "training_posts": len(trainer.train_dataset),
            "seconds": round(time.monotonic() - started),
            "resumed_at_step": trainer.resumed_from and checkpoints.step_of(trainer.resumed_from),
            "validation": figures,
        }
        write_json(folder / RESULT, {**STAMP, **result})
        if figures:
            shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
            logger.info("%s on validation: %s", folder.name, shown)
        if uploader:
            uploader.try_push(folder, folder.name)
    trainer.accelerator.wait_for_everyone()
    del trainer
    gc.collect()  # the trainer is full of cycles, and holds gigabytes


def _drop_what_only_resuming_needs(folder: Path, limit: int, best: str | None) -> None:
    """The last checkpoint's weights stay, to mend the stage from. So do more, if more than a spare were asked for."""
    checkpoints.prune(folder, limit if limit > 2 else 1, best)
    checkpoints.drop_optimizer_state(folder)
