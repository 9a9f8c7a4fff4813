"""Train DIP: as the first stage of a run, or alone for `visp train-dip`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from visp_trl import launch
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import LEARNT, Provenance
from visp_trl.data.rows import Row
from visp_trl.data.run_rows import read_run_rows
from visp_trl.data.splits import Splits, by_split
from visp_trl.errors import UserError
from visp_trl.hub.upload import Uploader
from visp_trl.jobs.disk_space import Size, size_of
from visp_trl.models.pretrained import inside_run, local_folder
from visp_trl.pipeline import idle_settings
from visp_trl.pipeline.inputs import check_reporting
from visp_trl.pipeline.rewards import RewardStage
from visp_trl.pipeline.run import RunSetup
from visp_trl.pipeline.run_record import recorded_content
from visp_trl.pipeline.stage_runner import run_stage, trainer_config, trainer_datasets
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.sarcasm.dip.data import load_labelled, tunes_detector, without_posts
from visp_trl.sarcasm.dip.metrics import detector_metrics
from visp_trl.sarcasm.dip.report import detector_card, detector_line
from visp_trl.sarcasm.dip.reward import DIPReward
from visp_trl.sarcasm.dip.trainer import DIPTrainer, DIPTrainingConfig, starting_detector
from visp_trl.sarcasm.migrations import resumed_detector_data
from visp_trl.settings.schema import DIPSettings, RunSettings, Settings, Stage
from visp_trl.storage import STAMP, write_json, write_text

logger = logging.getLogger(__name__)

_NOT_FOR_THE_TRAINER = {"text_model", "image_model", "model", "freeze_image_tower", "borrow_missing_images"}


class DIPStage(RewardStage):
    """Trains DIP on the labelled posts of `--reward_data`."""

    title = "DIP"
    data_flag = "reward_data"
    how_to_train_apart = "Train DIP with `visp train-dip`, and give its folder."

    @classmethod
    def load(cls, settings: Settings, table_rows: Sequence[Row], all_rows: Sequence[Row]) -> Self:
        return cls(settings, load_detector_data(settings, Splits.of(all_rows)))

    @property
    def trainer_settings(self) -> Stage:
        return self.settings.dip

    def size(self, policy: Size) -> Size:
        return size_of(starting_detector(self.settings.dip)[0])

    def starting_provenance(self) -> Provenance:
        if not self.settings.dip.model:
            return Provenance()
        unrecorded = "A detector started from one with no record, whose posts cannot be left out."
        record = Provenance.read(local_folder(inside_run(self.settings.dip.model, "reward")))
        return record or Provenance.unknown(unrecorded)

    def train(self, processor: PolicyProcessor | None, uploader: Uploader | None) -> None:
        settings, dip = self.settings, self.settings.dip

        def build() -> DIPTrainer:
            detector, detector_processor = starting_detector(dip)
            origin = dip.model or f"{dip.text_model} and {dip.image_model}"
            logger.info("Training DIP on %d posts, from %s.", len(self.data["train"]), origin)
            config = trainer_config(DIPTrainingConfig, dip, settings, self.folder, unused=_NOT_FOR_THE_TRAINER)
            return DIPTrainer(detector, config, processing_class=detector_processor, **trainer_datasets(self.data))

        run_stage(self.folder, build, lambda: self.record(self.folder), settings, uploader)

    def record(self, folder: Path) -> None:
        if not (folder / LEARNT).exists():
            tuned = ExampleHashes.of(self.data["validation"] if tunes_detector(self.settings.dip) else ())
            learnt = Provenance(ExampleHashes.of(self.data["train"]), tuned, seed=self.settings.seed)
            (learnt | self.starting_provenance()).save(folder)

    def evaluate(self) -> dict[str, Any]:
        """Score the detector on the posts that it has not learnt, and write its card."""
        self.record(self.folder)
        settings, split = self.settings, self.settings.report_split
        detector = DIPReward.from_pretrained(self.folder, launch.state().device, settings.mixed_precision)
        detector.cache_images()
        rows, left_out = without_learnt(self.data[split], detector.training_record(), split)
        figures = detector_metrics(detector.score, rows, settings.seed) if rows else {}
        if figures and left_out.posts:
            figures["left_out_as_learnt"] = left_out.posts
        write_text(self.folder / "README.md", detector_card(detector.model.config.sources or {}, settings, figures))
        return {"metrics": figures}

    def summary(self, result: Mapping[str, Any]) -> str | None:
        return detector_line(result["metrics"], self.settings.report_split) if "metrics" in result else None


def train_dip(settings: Settings) -> Path:
    """Train and score the detector alone, and return its folder. The held-out posts of `--data` are kept from it."""
    with RunSetup(settings) as setup:
        settings = setup.settings
        check_reporting(settings.report_to)
        idle_settings.refuse_idle(settings, (settings, idle_settings.idle_in_detector_alone(settings)))
        with launch.state().main_process_first():
            posts = by_split(read_run_rows(settings), settings.seed) if settings.data else None
            stage = DIPStage(settings, load_detector_data(settings, posts))
        setup.claim({stage.data_flag: stage.data}, reward_stage=stage)
        stage.train(None, setup.uploader)
        if launch.state().is_main_process:
            result = stage.evaluate()
            write_json(setup.folder / "report.json", {**STAMP, "split": settings.report_split, **result})
            print(stage.summary(result))
            if setup.uploader:
                setup.uploader.try_push(stage.folder)
            logger.info("Use the detector with --reward %s", stage.folder)
    return stage.folder


def load_detector_data(settings: RunSettings, posts: Splits | None) -> Splits:
    """The labelled data, from which the detector learns nothing of the policy's held-out `posts`, if given."""
    if settings.reward_data is None and settings.data is not None:
        raise UserError(
            "The `dip` reward has no public weights, so it must be trained. Give --reward_data (a table of image, "
            "text and label, or MMSD2.0). Or, in place of `dip`, give --reward a trained DIP's folder, a text "
            "classifier or a plug-in from rewards/."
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
    if left_out := len(labelled.train) - len(train):
        logger.info("Left out %d of DIP's training rows, which match the policy's held-out rows.", left_out)
    if tunes_detector(settings.dip):
        validation = without_posts(validation, posts.test)
        if left_out := len(labelled.validation) - len(validation):
            logger.info("Left out %d of DIP's validation rows, which match the policy's test rows.", left_out)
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
