"""Run a baseline's stock trainer, with sealed checkpoints and clean stops."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from visp_trl.data.rows import Row
from visp_trl.errors import Interrupted
from visp_trl.experiments.fine_tuned import FineTuned
from visp_trl.storage import atomic, remove
from visp_trl.trainers import checkpoints
from visp_trl.trainers.callbacks import OverflowGuard
from visp_trl.trainers.stopping import StopSignals

logger = logging.getLogger(__name__)

SCHEDULE = {"num_train_epochs", "max_steps", "per_device_train_batch_size", "learning_rate", "warmup_steps"}
CHECKPOINTS = "checkpoints"


def fine_tune(writer: FineTuned, rows: Sequence[Row], folder: Path, resumed: Path | None, device: torch.device) -> None:
    """Train the writer, which was loaded from `resumed` if there is one, and save it as `folder`."""
    settings, work = writer.settings, folder.with_name(CHECKPOINTS)
    logger.info("Fine-tuning %s on %d posts%s.", settings.model, len(rows), f", from {resumed}" if resumed else "")
    arguments = settings.model_dump(include=SCHEDULE | {"seed"}) | {
        "output_dir": str(work),
        "bf16": settings.mixed_precision == "bf16",
        "fp16": settings.mixed_precision == "fp16",
        "use_cpu": device.type == "cpu",
        "train_sampling_strategy": "group_by_length",
        "save_steps": 500,
        "logging_steps": 20,
        "logging_nan_inf_filter": False,
        "report_to": [],
    }
    trainer = writer.trainer(rows, arguments)
    signals, overflows = StopSignals(), OverflowGuard(trainer.accelerator)
    if resumed:
        overflows.load(resumed)
    trainer.add_callback(overflows)
    trainer.add_callback(_Checkpoints(writer, signals, overflows))
    with signals.listening():
        trainer.train(resumed and str(resumed))
    if trainer.state.global_step < trainer.state.max_steps:
        raise Interrupted(f"Stopped after saving step {trainer.state.global_step} in {work}.")
    overflows.check_result(trainer.model, trainer.state.global_step)
    writer.model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    with atomic(folder) as scratch:
        writer.save(scratch)
        remove(folder)
    remove(work)
    if signals.requested:
        raise Interrupted(f"Stopped after saving {folder}.")


class _Checkpoints(TrainerCallback):
    def __init__(self, writer: FineTuned, signals: StopSignals, overflows: OverflowGuard) -> None:
        self.writer, self.signals, self.overflows = writer, signals, overflows

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            control.should_save = False  # the model follows at once
        elif self.signals.requested:
            control.should_save = control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self.writer.save_processors(checkpoint)
        self.overflows.save(checkpoint)
        checkpoints.seal(checkpoint)
        checkpoints.prune(checkpoint.parent, 2, None)
