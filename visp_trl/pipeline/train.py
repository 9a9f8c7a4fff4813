"""The main job: a reward model, SFT and RL, then the model and its report."""

import logging
from pathlib import Path

from visp_trl import launch
from visp_trl.pipeline.export import export_model
from visp_trl.pipeline.next_steps import next_steps
from visp_trl.pipeline.results import report_run
from visp_trl.pipeline.run import Run, open_run
from visp_trl.pipeline.stages import train_ppo, train_reward, train_sft
from visp_trl.settings.schema import Settings

logger = logging.getLogger(__name__)


def train(settings: Settings) -> Path:
    """Run, or go on with, every stage, as recipes/sft_then_ppo.py does. Returns the folder of the final model."""
    with open_run(settings, extra_rewards=[], aux_losses=[]) as run:
        _train_stages(run)
        model = export_model(run)
        report_model(run)
    return model


def report_model(run: Run) -> None:
    """Score `model/`, put the figures in its card, and upload it if the settings ask for that."""
    if launch.state().is_main_process:
        report_run(run.settings, run.inputs, run.started, rewards=run.own_rewards)
        if run.uploader:
            run.uploader.try_push(run.folder / "model")
        print(next_steps(run.folder, run.inputs))


def train_policy(settings: Settings) -> None:
    """The stages alone, with no `model/` and no report."""
    with open_run(settings, extra_rewards=[], aux_losses=[]) as run:
        _train_stages(run)


def _train_stages(run: Run) -> None:
    train_reward(run, "before_sft")
    train_sft(run)
    train_reward(run, "after_sft")
    train_ppo(run)
