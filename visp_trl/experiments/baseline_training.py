"""Fine-tune a baseline with its stock trainer, so that it stops cleanly and resumes."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from visp_trl.data.rows import Row
from visp_trl.errors import Interrupted
from visp_trl.experiments.baseline_models import FineTuned
from visp_trl.runtime import machine_arguments
from visp_trl.storage import atomic, remove
from visp_trl.trainers import checkpoints
from visp_trl.trainers.callbacks import OverflowGuard
from visp_trl.trainers.stopping import StopSignals

logger = logging.getLogger(__name__)

SCHEDULE = {"num_train_epochs", "max_steps", "per_device_train_batch_size", "learning_rate", "warmup_steps"}
CHECKPOINTS = "checkpoints"


def fine_tune(
    baseline: FineTuned, rows: Sequence[Row], folder: Path, resumed: Path | None, device: torch.device
) -> None:
    """Train the baseline, which was loaded from `resumed` if there is one, and save it as `folder`."""
    settings, checkpoint_folder = baseline.settings, folder.with_name(CHECKPOINTS)
    logger.info("Fine-tuning %s on %d rows%s.", settings.model, len(rows), f", from {resumed}" if resumed else "")
    arguments = settings.model_dump(include=SCHEDULE | {"seed"}) | {
        "output_dir": str(checkpoint_folder),
        "train_sampling_strategy": "group_by_length",
        "save_steps": 500,
        "logging_steps": 20,
        "logging_nan_inf_filter": False,
        "report_to": [],
    }
    trainer = baseline.trainer(rows, arguments | machine_arguments(device, settings.mixed_precision))
    signals, overflows = StopSignals(), OverflowGuard(trainer.accelerator)
    if resumed:
        overflows.load(resumed)
    trainer.add_callback(overflows)
    trainer.add_callback(_CheckpointCallback(baseline, signals, overflows))
    with signals.listening():
        trainer.train(resumed and str(resumed))
    if trainer.state.global_step < trainer.state.max_steps:
        raise Interrupted(f"Stopped after saving step {trainer.state.global_step} in {checkpoint_folder}.")
    overflows.check_result(trainer.model, trainer.state.global_step)
    baseline.model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    with atomic(folder) as scratch:
        baseline.model.save_pretrained(scratch)
        baseline.save_processors(scratch)
        remove(folder)
    remove(checkpoint_folder)
    if signals.requested:
        raise Interrupted(f"Stopped after saving {folder}.")


class _CheckpointCallback(TrainerCallback):
    """Saves when a stop is requested, and makes each checkpoint complete enough to resume from."""

    def __init__(self, baseline: FineTuned, signals: StopSignals, overflows: OverflowGuard) -> None:
        self.baseline, self.signals, self.overflows = baseline, signals, overflows

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step >= state.max_steps:
            control.should_save = False  # the model follows at once
        elif self.signals.requested:
            control.should_save = control.should_training_stop = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        checkpoint = Path(str(args.output_dir), f"checkpoint-{state.global_step}")
        self.baseline.save_processors(checkpoint)
        self.overflows.save(checkpoint)
        checkpoints.seal(checkpoint)
        checkpoints.prune(checkpoint.parent, 2, None)
