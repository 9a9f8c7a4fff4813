"""Let a run, a baseline or a study that an earlier release began go on with the rows that it had."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from visp_trl.context.extraction import fill_context
from visp_trl.data.examples import PAIR, prompt_fields, read_examples
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits
from visp_trl.data.task import bundled_source, load_task, with_bundled_rows
from visp_trl.errors import UserError
from visp_trl.migrations.fingerprints import run_fingerprint
from visp_trl.migrations.splits import released_splits, split_rows_0_2, splits_0_1
from visp_trl.migrations.tables import JobSettings, read_rows_0_1, read_rows_0_2
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import RunSettings, Settings
from visp_trl.storage import json_lines

logger = logging.getLogger(__name__)

_Data = TypeVar("_Data", Splits, list[Row])


def resumed_run_splits(
    splits: Splits, recorded: str | None, settings: JobSettings, extractors: Mapping[str, str], device: torch.device
) -> Splits:
    """The splits with which a run or a baseline goes on.

    Args:
        splits: What this release makes of the run's data.
        recorded: The data's fingerprint in the run's record. None if the run is new.
        settings: The run's settings.
        extractors: The tool for each part of the image context.
        device: Where those run.

    Returns:
        An earlier release's splits of the same data if they have the recorded fingerprint, and otherwise `splits`.
    """
    fill = partial(fill_context, extractors=extractors, device=device)

    def in_0_2() -> Splits:
        rows = run_rows_0_2(settings)
        if isinstance(settings, Settings):
            rows = with_bundled_rows(rows, settings)
        return released_splits(fill(rows, task=load_task()))

    def in_0_1() -> Splits:
        return splits_0_1(fill(read_rows_0_1(settings), task=None), settings.seed)

    resumed = as_recorded(recorded, splits, in_0_2, in_0_1)
    if resumed is not splits:
        refuse_held_out(resumed.train, _marked_rows(settings), settings.output_dir)
    return resumed


def is_earlier_study_table(
    table: Path, text: str, settings: Settings, extractors: Mapping[str, str], device: torch.device
) -> bool:
    """Whether `text`, which is that of a study's `table`, is an earlier release's split of the same data."""

    def in_0_2() -> Splits:
        return released_splits(fill_context(run_rows_0_2(settings), {}, task=load_task()))

    for earlier in _readable(in_0_2, lambda: run_splits_0_1(settings)):
        if text == json_lines(fill_context(earlier.rows, extractors, device, task=None)):
            refuse_held_out(earlier.train, _marked_rows(settings), table.parent)
            return True
    return False


def as_recorded(recorded: str | None, data: _Data, *earlier: Callable[[], _Data]) -> _Data:
    """`data`, unless the `recorded` fingerprint is that of what an `earlier` release made of the same source."""

    def is_recorded(rows: Splits | list[Row]) -> bool:
        return run_fingerprint(rows if isinstance(rows, Splits) else {"train": rows}, recorded) == recorded

    if recorded is None or is_recorded(data):
        return data
    for old in _readable(*earlier):
        if is_recorded(old):
            logger.warning(
                "This run was started by an earlier release, which cleaned and split its data otherwise. It goes on "
                "with its own rows, and any that leak are left out of its scores. For clean rows, use a new "
                "--output_dir."
            )
            return old
    return data


def refuse_held_out(trained: Iterable[Row], marked: Iterable[Row], folder: str | Path | None) -> None:
    """Stop a job that was training on rows which, as they are `marked` when read today, their owner held out."""
    held_out = {row["id"] for row in marked if row.get("split", "train") != "train"}
    if ids := [row["id"] for row in trained if row["id"] in held_out]:
        raise UserError(
            f"{folder} cannot go on: an earlier release missed the split of its data, and was training on {len(ids)} "
            f"rows that you held out, such as {ids[0]}. Choose another --output_dir, or pass --overwrite_output_dir."
        )


def run_splits_0_1(settings: RunSettings) -> Splits:
    """A run's splits in 0.1.0, with no image context filled in."""
    return splits_0_1(read_rows_0_1(settings), settings.seed)


def run_rows_0_2(settings: JobSettings) -> list[Row]:
    """A run's rows with their split in 0.2.0, before any bundled data joined them."""
    source = bundled_source(settings) if isinstance(settings, Settings) and settings.data is None else None
    if source and source.rows:
        return split_rows_0_2(source.rows(), settings.seed)
    rows = read_rows_0_2(settings)
    if isinstance(settings, Settings) and _trained_on_every_pair(rows, settings):
        return [row | {"split": "train"} for row in rows]
    return split_rows_0_2(rows, settings.seed)


def _trained_on_every_pair(rows: Sequence[Row], settings: Settings) -> bool:
    """Whether 0.2.0 held nothing out: DPO on unsplit pairs, with no reward or reference to score a model by."""
    has_pairs = settings.algorithm == "dpo" and any(row.get(side) for row in rows for side in PAIR)
    return has_pairs and not (settings.ppo.skipped or settings.reward or {"text", "split"} & rows[0].keys())


def _marked_rows(settings: JobSettings) -> list[Row]:
    """The user's table as it is read today. Bundled data has no split that a release could have missed."""
    if not settings.data:
        return []
    fields, columns = prompt_fields(settings), column_map(settings.columns)
    return read_examples(settings.data, ["image"], fields=fields, columns=columns, skip_bad_rows=settings.skip_bad_rows)


def _readable(*releases: Callable[[], _Data]) -> Iterator[_Data]:
    for read in releases:
        with suppress(UserError):  # that release could not read such data, so no job was trained on it
            yield read()
