"""The main job: DIP, SFT, PPO, then the model and its report."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from visp_trl.data.splits import by_split
from visp_trl.hub.upload import Uploader
from visp_trl.pipeline import processes, run_folder, stages
from visp_trl.pipeline.inputs import Inputs, check_reporting, load_detector_data, load_inputs, read_generator_rows
from visp_trl.pipeline.results import export_model, report_detector, report_run
from visp_trl.settings.schema import Settings

logger = logging.getLogger(__name__)


def train(settings: Settings) -> Path:
    """Run, or go on with, every stage. Returns the folder of the final model."""
    started, folder = time.monotonic(), Path(str(settings.output_dir))
    with _trained(settings) as (settings, inputs, uploader):
        if processes.state().is_main_process:
            export_model(settings, inputs)
            report_run(settings, inputs, started)
            if uploader:
                uploader.try_push(folder / "model")
            logger.info("The model is in %s.", folder / "model")
    return folder / "model"


def train_policy(settings: Settings) -> None:
    """The stages alone, with no `model/` and no report."""
    with _trained(settings):
        pass


def train_dip(settings: Settings) -> Path:
    """The detector alone. With `data`, that table's held-out posts are kept out of its training."""
    asked, settings = settings, processes.start(settings)
    check_reporting(settings)
    uploader = _uploader(settings)
    posts = by_split(read_generator_rows(settings), settings.seed) if settings.data else None
    labelled = load_detector_data(settings, posts)
    folder = Path(str(settings.output_dir))
    with _claim(settings, asked, {"reward_data": labelled}):
        processes.state().wait_for_everyone()
        stages.train_reward(settings, labelled, uploader)
        if processes.state().is_main_process:
            report_detector(settings, labelled)
            if uploader:
                uploader.try_push(folder / "reward")
            logger.info("Use the detector with --reward %s", folder / "reward")
    return folder / "reward"


@contextmanager
def _trained(asked: Settings) -> Iterator[tuple[Settings, Inputs, Uploader | None]]:
    """Train, and keep the folder locked while the caller works in it."""
    settings = processes.start(asked)
    uploader = _uploader(settings)
    with processes.state().main_process_first():
        inputs = load_inputs(settings)
    extra = {"train": inputs.extra_posts} if inputs.extra_posts else None
    with _claim(settings, asked, {"data": inputs.posts, "reward_data": inputs.labelled, "extra_text": extra}):
        processes.state().wait_for_everyone()
        if inputs.labelled is not None:
            stages.train_reward(settings, inputs.labelled, uploader)
        if not (settings.sft.skipped or settings.sft_model):
            stages.train_sft(settings, inputs, uploader)
        if not settings.ppo.skipped:
            stages.train_ppo(settings, inputs, uploader)
        yield settings, inputs, uploader


def _uploader(settings: Settings) -> Uploader | None:
    if settings.push_to_hub and processes.state().is_main_process:
        return Uploader(settings.hub_model_id, settings.hub_private_repo)
    return None


def _claim(settings: Settings, asked: Settings, data: dict[str, Any]) -> AbstractContextManager[None]:
    state = processes.state()
    if not state.is_main_process:
        return nullcontext()
    hashes = {name: run_folder.fingerprint(splits) for name, splits in data.items()}
    return run_folder.claim(settings, hashes, state.num_processes, asked.mixed_precision == "auto")
