"""The main job: DIP, SFT, PPO, then the model and its report."""

import logging
from pathlib import Path

from visp_trl import launch
from visp_trl.data.splits import by_split
from visp_trl.pipeline import idle_settings
from visp_trl.pipeline.checks import check_reporting
from visp_trl.pipeline.export import export_model
from visp_trl.pipeline.next_steps import next_steps
from visp_trl.pipeline.results import report_run
from visp_trl.pipeline.run import Run, RunSetup, open_run
from visp_trl.pipeline.run_data import load_detector_data, read_generator_rows
from visp_trl.pipeline.stages import detector_stage, train_ppo, train_reward, train_sft
from visp_trl.sarcasm.dip.report import report_detector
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


def train_dip(settings: Settings) -> Path:
    """The detector alone. With `data`, that table's held-out posts are kept out of its training."""
    with RunSetup(settings) as opening:
        settings, folder = opening.settings, opening.folder / "reward"
        check_reporting(settings.report_to)
        idle_settings.refuse_idle(settings, (settings, idle_settings.idle_in_detector_alone(settings)))
        with launch.state().main_process_first():
            posts = by_split(read_generator_rows(settings), settings.seed) if settings.data else None
            labelled = load_detector_data(settings, posts)
        opening.claim({"reward_data": labelled})
        detector_stage(settings, labelled, opening.uploader)
        if launch.state().is_main_process:
            report_detector(settings, labelled)
            if opening.uploader:
                opening.uploader.try_push(folder)
            logger.info("Use the detector with --reward %s", folder)
    return folder


def _train_stages(run: Run) -> None:
    train_reward(run)
    train_sft(run)
    train_ppo(run)
