"""The labelled posts that a run trains DIP on, without the policy's held-out posts."""

import logging
from dataclasses import replace

from visp_trl.data.demo import demo_folder
from visp_trl.data.splits import Splits
from visp_trl.errors import UserError
from visp_trl.pipeline.run_folder import recorded_content
from visp_trl.sarcasm.dip.data import load_labelled, without_posts
from visp_trl.sarcasm.dip.trainer import starting_detector
from visp_trl.sarcasm.migrations import resumed_detector_data
from visp_trl.settings.schema import DIPSettings, RunSettings

logger = logging.getLogger(__name__)


def load_detector_data(settings: RunSettings, posts: Splits | None) -> Splits:
    """The labelled data, from which the detector learns nothing of the policy's held-out `posts`, if given."""
    if settings.reward_data is None and settings.data is not None:
        raise UserError(
            "The `dip` reward has no public weights, so it must be trained. Give --reward_data (labelled posts, such "
            "as MMSD2.0), or --reward with a trained DIP, a text classifier or a plug-in from rewards/."
        )
    if settings.dip.skipped:
        raise UserError("DIP cannot be trained for 0 steps. To use a trained one, give its folder as --reward.")

    labelled = resumed_detector_data(
        _without_held_out(settings, posts),
        recorded_content(settings, "reward_data"),
        settings,
        has_posts=posts is not None,
        is_tuned=tunes_detector(settings.dip),
    )
    _check_detector_data(settings.dip, labelled)
    starting_detector(settings.dip)
    return labelled


def tunes_detector(settings: DIPSettings) -> bool:
    """Whether its validation split changes the detector that is saved."""
    return bool(settings.calibrate or settings.metric_for_best_model)


def _without_held_out(settings: RunSettings, posts: Splits | None) -> Splits:
    labelled = load_labelled(
        settings.reward_data or demo_folder() / "labelled.jsonl",
        settings.reward_images,
        seed=settings.seed,
        borrow_missing_images=settings.dip.borrow_missing_images,
        skip_bad_rows=settings.skip_bad_rows,
        held_out=posts.held_out if posts else [],
    )
    if posts is not None:
        before = len(labelled.train)
        labelled = replace(labelled, train=without_posts(labelled.train, posts.held_out))
        logger.info("Kept %d of the generator's held-out posts out of DIP's training.", before - len(labelled.train))
    if posts is not None and tunes_detector(settings.dip):
        before = len(labelled.validation)
        labelled = replace(labelled, validation=without_posts(labelled.validation, posts.test))
        logger.info("Kept %d of its test posts out of DIP's validation.", before - len(labelled.validation))
    return labelled


def _check_detector_data(settings: DIPSettings, labelled: Splits) -> None:
    if {row["label"] for row in labelled.train} != {0, 1}:
        raise UserError(
            "The detector's training split needs both sarcastic (1) and plain (0) posts, beside those that have a "
            "held-out post's text or picture."
        )
    if settings.calibrate and {row["label"] for row in labelled.validation} != {0, 1}:
        raise UserError(
            "Calibrating DIP needs sarcastic and plain posts in the validation split of --reward_data. "
            "Add some, or pass --dip_calibrate false."
        )
    if (settings.metric_for_best_model or settings.eval_steps) and not labelled.validation:
        raise UserError("Validating DIP needs a validation split in --reward_data.")
