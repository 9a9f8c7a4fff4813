"""Run the command line in a child process that meets a fault at a chosen moment."""

import os
import resource
import signal
from pathlib import Path

from forks import exit_status, start
from transformers import Trainer

from visp_trl.cli import main
from visp_trl.pipeline import export
from visp_trl.trainers import checkpoints
from visp_trl.trainers.base import BaseTrainer


def run_with_fault(arguments, log, fault=None, moment="step", stage="", step=0):
    """The child's exit status."""
    return exit_status(start(_child, list(map(str, arguments)), fault, moment, stage, step, log=log), seconds=120)


def _child(arguments, fault, moment, stage, step):
    def strike():
        if fault == "full disk":  # every write past this size fails, as it would with no space left
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        else:
            os.kill(os.getpid(), fault)

    def trainer_is_due(trainer):
        return Path(trainer.args.output_dir).name == stage and trainer.state.global_step == step

    owner, name, is_due = {
        "step": (BaseTrainer, "training_step", trainer_is_due),
        "save": (Trainer, "_save_optimizer_and_scheduler", trainer_is_due),
        "seal": (checkpoints, "seal", lambda folder: folder.parts[-2:] == (stage, f"checkpoint-{step}")),
        "validation": (BaseTrainer, "evaluate", trainer_is_due),
        "export": (export, "save_ranker", lambda _: True),
    }[moment]
    original = getattr(owner, name)

    def faulty(first, *others, **options):
        if is_due(first):
            strike()
        return original(first, *others, **options)

    setattr(owner, name, faulty)
    main(arguments)
