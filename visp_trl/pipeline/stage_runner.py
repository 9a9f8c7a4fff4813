"""Run one stage of any kind: configure its trainer, train, resume or skip it, and record what it learnt from."""

import dataclasses
import gc
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from transformers import set_seed

from visp_trl import launch
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import LEARNT, Provenance
from visp_trl.data.rows import Row
from visp_trl.evaluation.provenance import policy_provenance, rewards_provenance, specs_provenance, training_rewards
from visp_trl.hub.upload import Uploader
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.run_folder import RESULT, is_dispensable, is_finished
from visp_trl.reports.summary import kept_step
from visp_trl.runtime import machine_arguments
from visp_trl.scoring.ranker import own_reward
from visp_trl.scoring.reward import RewardFunction
from visp_trl.scoring.weighted_sum import WeightedSum
from visp_trl.settings.schema import RunSettings, Stage
from visp_trl.storage import STAMP, write_json
from visp_trl.trainers import checkpoints
from visp_trl.trainers.base import BaseConfig, BaseTrainer
from visp_trl.trainers.callbacks import MetricsLog

logger = logging.getLogger(__name__)

Config = TypeVar("Config", bound=BaseConfig)
StageTrainer = TypeVar("StageTrainer", bound=BaseTrainer)


def is_done(folder: Path) -> bool:
    """Whether the stage in this folder needs no more training. If so, it says why."""
    if is_finished(folder):
        logger.info("%s is finished already.", folder)
    elif is_dispensable(folder):
        logger.info("%s is not trained again, since the run has its model.", folder)
    else:
        return False
    return True


def run_stage(
    folder: Path,
    build: Callable[[], StageTrainer],
    record: Callable[[], None],
    settings: RunSettings,
    uploader: Uploader | None,
) -> StageTrainer | None:
    """Train, resume or skip one stage, and return its trainer if it trained. `result.json` marks it as finished.

    Args:
        folder: The stage's folder in the run.
        build: Makes the trainer. It is called only if there is training left to do.
        record: Writes the stage's provenance into the folder.
        settings: The run's settings.
        uploader: Pushes the checkpoints and the result, if the run uploads.
    """
    if is_done(folder):
        if is_finished(folder) and launch.state().is_main_process:
            record()
        return None
    gc.collect()  # an earlier stage's trainer is full of cycles, and holds gigabytes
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
            limit = trainer.args.save_total_limit  # only the last is kept, unless more than a spare were asked for
            checkpoints.prune(folder, limit if limit > 2 else 1, trainer.state.best_model_checkpoint)
            checkpoints.drop_optimizer_state(folder)
        checkpoints.flush(folder)
        figures = {key.removeprefix("eval_"): value for key, value in validation.items()}
        result = {
            "steps": trainer.state.global_step,
            "training_posts": len(trainer.train_dataset),
            "seconds": round(time.monotonic() - started),
            "resumed_at_step": trainer.resumed_from and checkpoints.step_of(trainer.resumed_from),
            "validation": figures,
            **_course_of(trainer),
        }
        write_json(folder / RESULT, {**STAMP, **result})
        if sentence := kept_step(folder.name, result):
            logger.info("%s", sentence)
        if figures:
            shown = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
            logger.info("%s on validation: %s", folder.name, shown)
        if uploader:
            uploader.try_push(folder, folder.name)
    trainer.accelerator.wait_for_everyone()
    return trainer


def _course_of(trainer: BaseTrainer) -> dict[str, Any]:
    """Say in a stage's result how long it was to be, which step it kept, and where it trained on."""
    state, spans = trainer.state, trainer.schedule.spans
    kept = {"step": state.best_global_step, "metric": trainer.args.metric_for_best_model, "value": state.best_metric}
    return {
        "planned_steps": spans[-1][1],
        "stopped_early": state.global_step < spans[-1][1],
        "kept": kept if state.best_model_checkpoint else None,
        "trained_on_from": [start for start, _ in spans[1:]],
    }


def trainer_config(
    config_class: type[Config],
    stage: Stage,
    run: RunSettings,
    folder: Path,
    unused: set[str] | None = None,
    **more: Any,
) -> Config:
    """Build a trainer's config from a stage's settings, each of which but the `unused` must be a field of it."""
    values = stage.model_dump(exclude=unused) | more
    if unknown := values.keys() - {field.name for field in dataclasses.fields(config_class)}:
        raise TypeError(f"{config_class.__name__} has no field for the setting {', '.join(sorted(unknown))}.")
    if metric := values["metric_for_best_model"]:
        values |= {"load_best_model_at_end": True, "eval_steps": stage.save_steps}
        values.setdefault("greater_is_better", metric != "loss")
    else:
        values["early_stopping_patience"] = None
    return config_class(
        **values,
        **machine_arguments(launch.state().device, run.mixed_precision),
        output_dir=str(folder),
        seed=run.seed,
        activation_checkpointing=run.gradient_checkpointing,
        eval_strategy="steps" if values["eval_steps"] else "no",
        per_device_eval_batch_size=stage.per_device_train_batch_size,
        logging_first_step=True,
        report_to=[name for name in run.report_to if name != "none"],
        run_name=f"{folder.parent.absolute().name}-{folder.name}",
        disable_tqdm=False,
    )


def trainer_datasets(splits: Mapping[str, Sequence[Row]]) -> dict[str, Any]:
    """Return a trainer's `train_dataset` and `eval_dataset` keywords."""
    return {"train_dataset": splits["train"], "eval_dataset": splits["validation"] or None}


def record_policy(
    folder: Path, stage: str, inputs: Inputs, rewards: Sequence[str | RewardFunction] | None = None
) -> None:
    """Write what a policy has learnt from into its folder.

    `stage` is `sft`, `ppo` or `model`. `rewards` are the RL stage's, where they are not those of the settings.
    """
    if (folder / LEARNT).exists():
        return
    settings, run = inputs.settings, inputs.settings.folder
    if inputs.reward_stage and own_reward(run).exists():  # it may have no record yet
        inputs.reward_stage.record(own_reward(run))
    if stage == "model" and (last := Provenance.read(run / ("sft" if settings.ppo.skipped else "ppo"))):
        last.save(folder)
        return
    tuned = [config.metric_for_best_model and not config.skipped for config in (settings.sft, settings.ppo)]
    is_tuned = tuned[0] if stage == "sft" else any(tuned)
    # An extra example's image is a training row's.
    trained = ExampleHashes.of([*inputs.splits.train, *inputs.extra_rows])
    provenance = Provenance(trained, ExampleHashes.of(inputs.splits.validation if is_tuned else ()), seed=settings.seed)
    given = training_rewards(settings, stage) if rewards is None else rewards
    specs = [reward for reward in given if isinstance(reward, str)]
    provenance |= specs_provenance(specs, run, settings.reward_options)
    provenance |= rewards_provenance([WeightedSum.of(reward) for reward in given if not isinstance(reward, str)])
    if settings.sft_model:
        provenance |= policy_provenance(settings.sft_model)
    provenance.save(folder)
