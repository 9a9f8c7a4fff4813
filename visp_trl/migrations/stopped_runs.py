"""Let a run that an earlier release began go on with the rows that it had."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from visp_trl.data.demo import demo_folder
from visp_trl.data.prompt_templates import template_fields
from visp_trl.data.rows import Row
from visp_trl.data.splits import Splits
from visp_trl.data.task import bundled_source
from visp_trl.errors import UserError
from visp_trl.jobs.fingerprints import fingerprint_splits
from visp_trl.migrations import rows_0_2
from visp_trl.pipeline.task import has_nothing_to_score
from visp_trl.settings.loading import column_map
from visp_trl.settings.schema import PARTS, RunSettings, Settings

logger = logging.getLogger(__name__)


def as_recorded(recorded: str | None, splits: Splits, *earlier: Callable[[], Splits]) -> Splits:
    """`splits`, unless the run that goes on was trained on the rows that an `earlier` release made of the same data."""
    if recorded is None or fingerprint_splits(splits) == recorded:
        return splits
    for make_rows in earlier:
        try:
            old = make_rows()
        except UserError:  # that release could not read such data, so the run was not trained on it
            continue
        if fingerprint_splits(old) == recorded:
            logger.warning(
                "This run was started by an earlier release, which cleaned and split its data otherwise. It goes on "
                "with its own rows, and any that leak are left out of its scores. For clean rows, use a new "
                "--output_dir."
            )
            return old
    return splits


def refuse_held_out(trained: Iterable[Row], marked: Iterable[Row], folder: str | Path | None) -> None:
    """`marked` are the rows as they are read today, with the split that their owner gave them, if any."""
    held_out = {row["id"] for row in marked if row.get("split", "train") != "train"}
    if ids := [row["id"] for row in trained if row["id"] in held_out]:
        raise UserError(
            f"{folder} cannot go on: an earlier release missed the split of its data, and was training on {len(ids)} "
            f"rows that you held out, such as {ids[0]}. Choose another --output_dir, or pass --overwrite_output_dir."
        )


def prompt_fields(settings: RunSettings) -> list[str]:
    """The table's columns that the run's template names. A detector's run has no template."""
    template = settings.prompt_template if isinstance(settings, Settings) else None
    return [name for name in template_fields(template or "") if name not in PARTS]


def rows_of_0_2(settings: RunSettings) -> list[Row]:
    """The run's posts as 0.2.0 split them, before any written set joined them."""
    source = bundled_source(settings) if isinstance(settings, Settings) and settings.data is None else None
    if source and source.rows:
        return rows_0_2.split_rows(source.rows(), settings.seed)
    rows = rows_0_2.read_posts(
        settings.data or demo_folder() / "posts.jsonl",
        prompt_fields(settings),
        settings.optional_target,
        column_map(settings.columns),
        settings.skip_bad_rows,
    )
    if isinstance(settings, Settings) and has_nothing_to_score(rows, settings):
        return [row | {"split": "train"} for row in rows]
    return rows_0_2.split_rows(rows, settings.seed)
