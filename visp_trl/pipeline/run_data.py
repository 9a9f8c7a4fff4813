"""A run's posts and its detector's data, with the held-out posts kept out of all that it learns from."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import check_usable, choose_extractors
from visp_trl.data import format_1
from visp_trl.data.demo import demo_folder
from visp_trl.data.extra_text import extra_posts
from visp_trl.data.giveaways import without_giveaways
from visp_trl.data.labelled import load_labelled, without_posts
from visp_trl.data.posts import read_posts
from visp_trl.data.rows import Row
from visp_trl.data.splits import as_datasets
from visp_trl.errors import UserError
from visp_trl.pipeline.rewards import starting_detector
from visp_trl.pipeline.run_folder import fingerprint, starts_again
from visp_trl.pipeline.run_record import read_record
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import PARTS, DIPSettings, RunSettings

logger = logging.getLogger(__name__)

Splits = TypeVar("Splits")


def read_generator_rows(
    settings: RunSettings, required: Collection[str] | None = None, fields: Collection[str] = ()
) -> list[Row]:
    source = settings.data or demo_folder() / "posts.jsonl"
    return read_posts(
        source,
        required,
        fields=fields,
        optional_target=settings.optional_target,
        columns=column_map(settings.columns),
        skip_bad_rows=settings.skip_bad_rows,
    )


def format_1_rows(settings: RunSettings) -> list[Row]:
    source = settings.data or demo_folder(format_1=True) / "posts.jsonl"
    return format_1.read_posts(source, column_map(settings.columns), settings.skip_bad_rows)


def format_1_posts(settings: RunSettings) -> Any:
    return format_1.split_posts(format_1_rows(settings), settings.seed)


def run_extractors(settings: Any, parts: Sequence[str], rows: Sequence[Row]) -> dict[str, str]:
    """For each part: the flag's tool, else the table's, else the preset's."""
    asked = {part: getattr(settings, f"{part}_extractor") for part in PARTS}
    return choose_extractors(parts, asked, rows, default_ocr=settings.default_ocr_extractor)


def load_run_posts(
    settings: RunSettings, rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device
) -> Any:
    """`rows`, which are split already, with all that their prompts need."""

    def before() -> Any:
        return format_1.split_posts(fill_context(format_1_rows(settings), extractors, device), settings.seed)

    posts = as_datasets(without_giveaways(fill_context(rows, extractors, device)))
    return as_recorded(recorded_content(settings, "data"), posts, before)


def with_one_prompt(rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device) -> Any:
    """The splits, with only the first training post's picture read. Each tool that the others need is checked."""
    for part, spec in extractors.items():
        if any(row.get(part) is None for row in rows):
            check_usable(part, spec)
    first = next(place for place, row in enumerate(rows) if row["split"] == "train")
    read = without_giveaways(fill_context([rows[first]], extractors, device))
    return as_datasets([*rows[:first], *read, *rows[first + 1 :]])


def load_extra_text(source: str, settings: RunSettings, posts: Any) -> list[Row]:
    return as_recorded(
        recorded_content(settings, "extra_text"),
        {"train": extra_posts(source, posts, settings.seed)},
        lambda: {"train": format_1.extra_posts(source, posts, settings.seed)},
    )["train"]


def load_detector_data(settings: RunSettings, posts: Any) -> Any:
    """The labelled data, from which the detector learns nothing of the generator's held-out `posts`, if given."""
    if settings.reward_data is None and settings.data is not None:
        raise UserError(
            "The `dip` reward has no public weights, so it must be trained. Give --reward_data (labelled posts, such "
            "as MMSD2.0), or --reward with a trained DIP, a text classifier or a plug-in from rewards/."
        )
    if settings.dip.skipped:
        raise UserError("DIP cannot be trained for 0 steps. To use a trained one, give its folder as --reward.")

    def before() -> Any:
        return format_1.detector_data(
            settings.reward_data or demo_folder(format_1=True) / "labelled.jsonl",
            settings.reward_images,
            _held_out(None if posts is None else format_1_posts(settings)),
            seed=settings.seed,
            borrow=settings.dip.borrow_missing_images,
            skip_bad_rows=settings.skip_bad_rows,
        )

    labelled = as_recorded(recorded_content(settings, "reward_data"), _without_held_out(settings, posts), before)
    _check_detector_data(settings.dip, labelled)
    starting_detector(settings.dip)
    return labelled


def tunes_detector(settings: DIPSettings) -> bool:
    """Whether its validation split changes the detector that is saved."""
    return bool(settings.calibrate or settings.metric_for_best_model)


def recorded_content(settings: RunSettings, flag: str) -> str | None:
    """The fingerprint of that flag's data in the run that this one goes on with, if there is one."""
    folder = Path(str(settings.output_dir))
    if starts_again(folder, settings.overwrite_output_dir):
        return None
    return read_record(folder).get("facts", {}).get(f"the content of --{flag}")


def as_recorded(recorded: str | None, splits: Splits, in_format_1: Callable[[], Splits]) -> Splits:
    """`splits`, unless the run that goes on was trained on the rows that format 1 made of the same data."""
    if recorded is None or fingerprint(splits) == recorded:
        return splits
    try:
        old = in_format_1()
    except UserError:  # format 1 could not read such data, so the run was not trained on it
        return splits
    if fingerprint(old) != recorded:
        return splits
    logger.warning(
        "This run was started by an earlier release, which cleaned and split its data otherwise. It goes "
        "on with its own rows, and any that leak are left out of its scores. For clean rows, use a new --output_dir."
    )
    return old


def _held_out(posts: Any) -> list[Row]:
    return [] if posts is None else [*posts["validation"], *posts["test"]]


def _without_held_out(settings: RunSettings, posts: Any) -> Any:
    labelled = load_labelled(
        settings.reward_data or demo_folder() / "labelled.jsonl",
        settings.reward_images,
        seed=settings.seed,
        borrow_missing_images=settings.dip.borrow_missing_images,
        skip_bad_rows=settings.skip_bad_rows,
        held_out=_held_out(posts),
    )
    if posts is not None:
        before = len(labelled["train"])
        labelled["train"] = without_posts(labelled["train"], _held_out(posts))
        logger.info("Kept %d of the generator's held-out posts out of DIP's training.", before - len(labelled["train"]))
    if posts is not None and tunes_detector(settings.dip):
        before = len(labelled["validation"])
        labelled["validation"] = without_posts(labelled["validation"], posts["test"])
        logger.info("Kept %d of its test posts out of DIP's validation.", before - len(labelled["validation"]))
    return labelled


def _check_detector_data(settings: DIPSettings, labelled: Any) -> None:
    if set(labelled["train"]["label"]) != {0, 1}:
        raise UserError(
            "The detector's training split needs both sarcastic (1) and plain (0) posts, beside those that have a "
            "held-out post's text or picture."
        )
    if settings.calibrate and set(labelled["validation"]["label"]) != {0, 1}:
        raise UserError(
            "Calibrating DIP needs sarcastic and plain posts in the validation split of --reward_data. "
            "Add some, or pass --dip_calibrate false."
        )
    if (settings.metric_for_best_model or settings.eval_steps) and not len(labelled["validation"]):
        raise UserError("Validating DIP needs a validation split in --reward_data.")
