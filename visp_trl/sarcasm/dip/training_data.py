"""The labelled posts that a run trains DIP on, without the policy's held-out posts."""

import logging

from visp_trl.data.splits import Splits
from visp_trl.errors import UserError
from visp_trl.pipeline.run_folder import recorded_content
from visp_trl.sarcasm.dip.data import load_labelled, tunes_detector, without_posts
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

    labelled = load_labelled(settings) if posts is None else _without_held_out(settings, posts)
    recorded = recorded_content(settings, "reward_data")
    labelled = resumed_detector_data(labelled, recorded, settings, has_posts=posts is not None)
    _check_detector_data(settings.dip, labelled)
    starting_detector(settings.dip)  # refuses an unfit encoder before any training
    return labelled


def _without_held_out(settings: RunSettings, posts: Splits) -> Splits:
    labelled = load_labelled(settings, posts.held_out)
    train, validation = without_posts(labelled.train, posts.held_out), labelled.validation
    logger.info("Kept %d of the generator's held-out posts out of DIP's training.", len(labelled.train) - len(train))
    if tunes_detector(settings.dip):
        validation = without_posts(validation, posts.test)
        logger.info("Kept %d of its test posts out of DIP's validation.", len(labelled.validation) - len(validation))
    return Splits(train, validation, labelled.test)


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
