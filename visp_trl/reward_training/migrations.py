"""The comparisons on which 0.2.0 trained a reward, so that a job that it stopped resumes exactly."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from visp_trl.data.rows import Row
from visp_trl.data.tables.user_split import without_inferred_splits
from visp_trl.data.text import letters_key
from visp_trl.migrations.splits import image_groups_0_2, matcher_0_2
from visp_trl.migrations.stopped_runs import refuse_held_out
from visp_trl.reward_training.comparisons import Comparison, compare, rows_of
from visp_trl.reward_training.data import RewardData, Sides
from visp_trl.reward_training.holding_out import linked, with_splits, without_leaks
from visp_trl.reward_training.reading import Judgement, read_judgements


def resumed_comparisons(record: Mapping[str, Any], data: RewardData) -> Sides | None:
    """The comparisons that 0.2.0 made of this data, if `record` is of a job that it began on them."""
    if not record or record["format_version"] != 1:
        return None
    with without_inferred_splits():
        as_read = data.with_context(read_judgements(data.settings, **data.table_options))
    training, held_out = data.by_side(_comparisons_0_2(as_read, data.settings.seed))
    if data.fingerprint([*training, *held_out]) != record["job"]["data"]:
        return None

    def named(example: Row, text: str) -> Row:
        return example | {"id": f"{example['id']} ({text[:40]!r})"}

    marked = (named(judgement.example, text) for judgement in data.judgements for text, _ in judgement.completions)
    refuse_held_out((named(row, row["text"]) for row in rows_of(training)), marked, data.settings.output_dir)
    return training, held_out


def _comparisons_0_2(judgements: Sequence[Judgement], seed: int) -> list[Comparison]:
    """The comparisons of 0.2.0, which redrew a split with no training rows and compared a `source` with itself."""
    named = {judgement.example["split"] for judgement in judgements if "split" in judgement.example}
    groups = linked(judgements, image_groups_0_2, _text_keys)
    placed = with_splits(judgements, groups, seed, keeps_given="train" in named and len(named) > 1)
    is_held_out = matcher_0_2(judgement.example for judgement in placed if judgement.example["split"] != "train")
    images = {image for judgement in placed for image in judgement.images}
    kept = without_leaks(placed, {image for image in images if is_held_out({"image": image})}, _text_keys)
    apart = [replace(row, about=row.about and (repr(row.about), str(row.example["source"]))) for row in kept]
    return compare(apart, seed, linked(kept, image_groups_0_2, _text_keys))


def _text_keys(judgement: Judgement) -> list[str]:
    return [letters_key(text) for text, _ in judgement.completions]
