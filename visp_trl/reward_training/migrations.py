"""The comparisons on which 0.2.0 trained a reward, so that a job that it stopped resumes exactly."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from visp_trl.data.rows import Row
from visp_trl.data.splits import assign_splits
from visp_trl.data.tables.user_split import without_inferred_splits
from visp_trl.data.text import letters_key
from visp_trl.migrations.splits import image_groups_0_2, matcher_0_2
from visp_trl.migrations.stopped_runs import refuse_held_out
from visp_trl.reward_training import data
from visp_trl.reward_training.comparisons import Comparison, compare, fingerprint_comparisons, rows_of
from visp_trl.reward_training.holding_out import linked_by_keys
from visp_trl.reward_training.reading import Judgement, ReadOptions, read_judgements
from visp_trl.settings.reward_training import RewardTrainingSettings


def resumed_comparisons(
    recorded: str,
    judgements: Sequence[Judgement],
    settings: RewardTrainingSettings,
    how: ReadOptions,
    tools: Mapping[str, str],
    device: torch.device,
) -> tuple[list[Comparison], list[Comparison]] | None:
    """The training and held-out comparisons that 0.2.0 made of this data, if they have the `recorded` fingerprint."""
    with without_inferred_splits():
        as_read = data.with_context(read_judgements(settings.data, how), tools, device)
    training, held_out = data.by_side(_comparisons_0_2(as_read, settings.seed), settings)
    if fingerprint_comparisons([*training, *held_out], tools) != recorded:
        return None

    def named(example: Row, text: str) -> Row:
        return example | {"id": f"{example['id']} ({text[:40]!r})"}

    marked = (named(judgement.example, text) for judgement in judgements for text, _ in judgement.completions)
    refuse_held_out((named(row, row["text"]) for row in rows_of(training)), marked, settings.output_dir)
    return training, held_out


def _comparisons_0_2(judgements: Sequence[Judgement], seed: int) -> list[Comparison]:
    """The comparisons of 0.2.0, which redrew a split with no training rows and compared a `source` with itself."""
    named = {judgement.example["split"] for judgement in judgements if "split" in judgement.example}
    placed = []
    for judgement, drawn in zip(judgements, assign_splits(_linked(judgements), seed), strict=True):
        split = judgement.example.get("split") if "train" in named and len(named) > 1 else None
        example = judgement.example | {"split": split or ("train" if drawn == "train" else "validation")}
        placed.append(replace(judgement, example=example))
    kept = _without_leaks(placed)
    apart = [replace(row, about=row.about and (repr(row.about), str(row.example["source"]))) for row in kept]
    return compare(apart, seed, _linked(kept))


def _linked(judgements: Sequence[Judgement]) -> list[int]:
    return linked_by_keys(
        judgements, image_groups_0_2, lambda judgement: [letters_key(text) for text, _ in judgement.completions]
    )


def _without_leaks(judgements: Sequence[Judgement]) -> list[Judgement]:
    held_out = [judgement for judgement in judgements if judgement.example["split"] != "train"]
    texts = {letters_key(text) for judgement in held_out for text, _ in judgement.completions}
    is_shown, kept = matcher_0_2(judgement.example for judgement in held_out), []
    for judgement in judgements:
        completions, image = judgement.completions, judgement.example.get("image")
        if judgement.example["split"] == "train" and image:
            completions = [] if is_shown({"image": image}) else completions
        elif judgement.example["split"] == "train":
            completions = [rated for rated in completions if letters_key(rated[0]) not in texts]
        if len(completions) > judgement.is_pair:
            kept.append(replace(judgement, completions=completions))
    return kept
