"""The three training stages. Each resumes from its last checkpoint, and is skipped once finished."""

import dataclasses
import gc
import logging
import time
from pathlib import Path
from typing import Any

from transformers import set_seed

from visp_trl.hub.upload import Uploader
from visp_trl.models.lora import load_adapted
from visp_trl.models.policy import VispModel
from visp_trl.pipeline import processes
from visp_trl.pipeline.examples import ppo_examples, sft_examples
from visp_trl.pipeline.inputs import Inputs
from visp_trl.pipeline.policies import peft_config, run_rewards, starting_detector, starting_policy
from visp_trl.pipeline.run_folder import RESULT, is_finished
from visp_trl.settings.schema import Settings, Stage
from visp_trl.storage import write_json
from visp_trl.trainers import checkpoints
from visp_trl.trainers.callbacks import MetricsLog
from visp_trl.trainers.dip import DIPTrainer, DIPTrainingConfig
from visp_trl.trainers.ppo import PPOTrainer
from visp_trl.trainers.ppo_config import PPOConfig
from visp_trl.trainers.sft import SFTConfig, SFTTrainer

logger = logging.getLogger(__name__)


def train_reward(settings: Settings, labelled: Any, uploader: Uploader | None) -> None:
    def build(folder: Path) -> DIPTrainer:
        detector, processor = starting_detector(settings.dip)
        origin = settings.dip.model or f"{settings.dip.text_model} and {settings.dip.image_model}"
        logger.info("Training DIP on %d posts, from %s.", len(labelled["train"]), origin)
        return DIPTrainer(
            detector,
            trainer_config(DIPTrainingConfig, settings, settings.dip, folder),
            processing_class=processor,
            **_datasets(labelled),
        )

    _run_stage("reward", build, settings, uploader)


def train_sft(settings: Settings, inputs: Inputs, uploader: Uploader | None) -> None:
    def build(folder: Path) -> SFTTrainer:
        logger.info("Supervised fine-tuning.")
        examples = sft_examples(settings, inputs)
        return SFTTrainer(
            starting_policy(settings, checkpoints.last_checkpoint(folder))[0],
            trainer_config(SFTConfig, settings, settings.sft, folder),
            processing_class=inputs.processor,
            peft_config=peft_config(settings),
            **_datasets({**inputs.posts, "train": examples}),
        )

    _run_stage("sft", build, settings, uploader)


def train_ppo(settings: Settings, inputs: Inputs, uploader: Uploader | None) -> None:
    def build(folder: Path) -> PPOTrainer:
        logger.info("PPO against %s.", " + ".join(settings.reward))
        sft, examples = folder.parent / "sft", ppo_examples(settings, inputs)
        if not is_finished(sft):
            policy = starting_policy(settings, checkpoints.last_checkpoint(folder))[0]
        elif settings.use_peft:
            policy = load_adapted(sft, value_head=settings.ppo.estimator == "gae")
        else:
            policy = VispModel.from_pretrained(sft)
        return PPOTrainer(
            policy,
            trainer_config(PPOConfig, settings, settings.ppo, folder),
            reward=run_rewards(settings, settings.reward),
            processing_class=inputs.processor,
            peft_config=peft_config(settings),
            samples_file=folder.parent / "samples.jsonl",
            **_datasets({**inputs.posts, "train": examples}),
        )

    _run_stage("ppo", build, settings, uploader)


def trainer_config(config_class: Any, settings: Settings, stage: Stage, folder: Path) -> Any:
    accepted = {field.name for field in dataclasses.fields(config_class)}
    values = stage.model_dump() | settings.model_dump(include={"seed", "ce_reduction"})
    if metric := values["metric_for_best_model"]:
        values |= {
            "load_best_model_at_end": True,
            "greater_is_better": metric != "loss",
            "eval_steps": stage.save_steps,
        }
    if settings.gradient_checkpointing:  # Transformers is renaming this field
        values["activation_checkpointing" if "activation_checkpointing" in accepted else "gradient_checkpointing"] = (
            True
        )
    return config_class(
        **{name: value for name, value in values.items() if name in accepted},
        output_dir=str(folder),
        eval_strategy="steps" if values["eval_steps"] else "no",
        per_device_eval_batch_size=stage.per_device_train_batch_size,
        logging_first_step=True,
        bf16=settings.mixed_precision == "bf16",
        fp16=settings.mixed_precision == "fp16",
        use_cpu=processes.state().device.type == "cpu",
        report_to=[name for name in settings.report_to if name != "none"],
        run_name=f"{folder.parent.absolute().name}-{folder.name}",
        disable_tqdm=False,
    )


def _datasets(splits: Any) -> dict[str, Any]:
    return {
        "train_dataset": splits["train"],
        "eval_dataset": splits["validation"] if len(splits["validation"]) else None,
    }


def _run_stage(name: str, build: Any, settings: Settings, uploader: Uploader | None) -> None:
    folder = Path(str(settings.output_dir), name)
    if is_finished(folder):
        logger.info("%s is finished already.", folder)
        return
    started = time.monotonic()
    set_seed(settings.seed)
    trainer = build(folder)
    trainer.add_callback(MetricsLog(folder.parent / "metrics.jsonl", name))
    if uploader:
        trainer.add_callback(uploader.checkpoint_callback(name))
    if resumed := checkpoints.last_checkpoint(folder):
        logger.info("Resuming from %s.", resumed)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()
    validation = trainer.evaluate() if trainer.eval_dataset else {}
    if trainer.is_world_process_zero():
        checkpoints.flush(folder)
        result = {
            "steps": trainer.state.global_step,
            "training_posts": len(trainer.train_dataset),
            "seconds": round(time.monotonic() - started),
            "resumed_at_step": resumed and checkpoints.step_of(resumed),
            "validation": {key.removeprefix("eval_"): value for key, value in validation.items()},
        }
        write_json(folder / RESULT, result)
        logger.info(
            "%s on validation: %s", name, ", ".join(f"{key} {value:.4g}" for key, value in result["validation"].items())
        )
        if uploader:
            uploader.try_push(folder, name)
    trainer.accelerator.wait_for_everyone()
    del trainer
    gc.collect()  # the trainer is full of cycles, and holds gigabytes
