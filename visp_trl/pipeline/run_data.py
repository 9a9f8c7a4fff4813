"""A run's posts and its detector's data, with the held-out posts kept out of all that it learns from."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from visp_trl.context.extraction import fill_context
from visp_trl.context.specs import check_usable, choose_extractors
from visp_trl.data.demo import demo_folder
from visp_trl.data.examples import read_posts
from visp_trl.data.leaks.answers import without_giveaways
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits
from visp_trl.data.task import bundled_source
from visp_trl.errors import UserError
from visp_trl.migrations import rows_0_1, rows_0_2
from visp_trl.migrations.stopped_runs import as_recorded, prompt_fields, refuse_held_out, rows_of_0_2
from visp_trl.pipeline.rewards import starting_detector
from visp_trl.pipeline.run_folder import starts_again
from visp_trl.pipeline.run_record import read_record
from visp_trl.sarcasm import synthetic
from visp_trl.sarcasm.dip.data import labelled_rows, load_labelled, read_texts, without_posts
from visp_trl.sarcasm.extra_text import extra_posts
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import PARTS, DIPSettings, RunSettings, Settings

logger = logging.getLogger(__name__)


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


def starting_rows(settings: Settings) -> list[Row]:
    """The rows of `--data`; or else those of the bundled data, or of the demo set."""
    if settings.data is None and (source := bundled_source(settings)) and source.rows:
        logger.info("Using the package's scenes: model-written comments on descriptions that stand in for photos.")
        return source.rows()
    if settings.data is None:
        logger.info("Using the demo set. It is synthetic: model-written comments on pictures drawn by code.")
    return read_generator_rows(settings, fields=prompt_fields(settings))


def with_bundled_rows(rows: list[Row], settings: Settings) -> list[Row]:
    """The split `starting_rows` with the bundled data, unless they are that data."""
    source = bundled_source(settings)
    return source.add_to(rows) if source and (settings.data or not source.rows) else rows


def format_1_rows(settings: RunSettings) -> list[Row]:
    source = settings.data or demo_folder(format_1=True) / "posts.jsonl"
    return rows_0_1.read_posts(source, column_map(settings.columns), settings.skip_bad_rows)


def format_1_posts(settings: RunSettings) -> Splits:
    return rows_0_1.split_posts(format_1_rows(settings), settings.seed)


def run_extractors(settings: Any, parts: Sequence[str], rows: Sequence[Row]) -> dict[str, str]:
    """For each part: the flag's tool, else the table's, else the preset's."""
    asked = {part: getattr(settings, f"{part}_extractor") for part in PARTS}
    return choose_extractors(parts, asked, rows, default_ocr=settings.default_ocr_extractor)


def load_run_posts(
    settings: Settings, rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device
) -> Splits:
    """`rows`, which are split already, with all that their prompts need."""

    def in_0_2() -> Splits:
        old = fill_context(with_bundled_rows(rows_of_0_2(settings), settings), extractors, device)
        return rows_0_1.released_datasets(without_giveaways(old))

    def in_0_1() -> Splits:
        return rows_0_1.split_posts(fill_context(format_1_rows(settings), extractors, device), settings.seed)

    new = Splits.of(without_giveaways(fill_context(rows, extractors, device), settings.prompt_template))
    posts = as_recorded(recorded_content(settings, "data"), new, in_0_2, in_0_1)
    if posts is not new and settings.data:
        marked = read_generator_rows(settings, ("image",), prompt_fields(settings))
        refuse_held_out(posts.train, marked, settings.output_dir)
    return posts


def load_rated(
    settings: Settings, rated: Sequence[Row], extractors: Mapping[str, str], device: torch.device
) -> list[Row]:
    """The prompts that `reader` learns from, with all that they need."""

    def filled(rows: Sequence[Row]) -> dict[str, list[Row]]:
        return {"train": fill_context(rows, extractors, device)}

    return as_recorded(
        recorded_content(settings, "written_set") if rated else None,
        filled(rated),
        lambda: filled(synthetic.rated_prompts(settings.written_set, rows_of_0_2(settings))),
    )["train"]


def with_one_prompt(
    rows: Sequence[Row], extractors: Mapping[str, str], device: torch.device, prompt_template: str | None = None
) -> Splits:
    """The splits, with only the first training post's picture read. Each tool that the others need is checked."""
    for part, spec in extractors.items():
        if any(row.get(part) is None for row in rows):
            check_usable(part, spec)
    first = next(place for place, row in enumerate(rows) if row["split"] == "train")
    read = without_giveaways(fill_context([rows[first]], extractors, device), prompt_template)
    return Splits.of([*rows[:first], *read, *rows[first + 1 :]])


def load_extra_text(source: str, settings: RunSettings, posts: Splits) -> list[Row]:
    new = {"train": extra_posts(source, posts, settings.seed)}
    extra = as_recorded(
        recorded_content(settings, "extra_text"),
        new,
        lambda: {"train": rows_0_2.extra_posts(source, posts, settings.seed)},
        lambda: {"train": rows_0_1.extra_posts(source, posts, settings.seed)},
    )
    if extra is not new:
        marked = (row | {"id": f"extra-{row['id']}"} for row in labelled_rows(read_texts(source)))
        refuse_held_out(extra["train"], marked, settings.output_dir)
    return extra["train"]


def load_detector_data(settings: RunSettings, posts: Splits | None) -> Splits:
    """The labelled data, from which the detector learns nothing of the generator's held-out `posts`, if given."""
    if settings.reward_data is None and settings.data is not None:
        raise UserError(
            "The `dip` reward has no public weights, so it must be trained. Give --reward_data (labelled posts, such "
            "as MMSD2.0), or --reward with a trained DIP, a text classifier or a plug-in from rewards/."
        )
    if settings.dip.skipped:
        raise UserError("DIP cannot be trained for 0 steps. To use a trained one, give its folder as --reward.")

    def in_0_2() -> Splits:
        return rows_0_2.detector_data(
            settings.reward_data or demo_folder() / "labelled.jsonl",
            settings.reward_images,
            [] if posts is None else [row for row in rows_of_0_2(settings) if row["split"] != "train"],
            seed=settings.seed,
            borrow=settings.dip.borrow_missing_images,
            skip_bad_rows=settings.skip_bad_rows,
            is_tuned=tunes_detector(settings.dip),
        )

    def in_0_1() -> Splits:
        return rows_0_1.detector_data(
            settings.reward_data or demo_folder(format_1=True) / "labelled.jsonl",
            settings.reward_images,
            format_1_posts(settings).held_out if posts else [],
            seed=settings.seed,
            borrow=settings.dip.borrow_missing_images,
            skip_bad_rows=settings.skip_bad_rows,
        )

    new = _without_held_out(settings, posts)
    labelled = as_recorded(recorded_content(settings, "reward_data"), new, in_0_2, in_0_1)
    if labelled is not new and settings.reward_data:
        marked = labelled_rows(read_texts(settings.reward_data), settings.skip_bad_rows)
        refuse_held_out(labelled.train, marked, settings.output_dir)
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
