"""The reward of unranked comments, post by post, so that two sets of them can be paired."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.evaluation.cheating import variety
from visp_trl.evaluation.statistics import defined, mean_of_known, paired, resample_counts
from visp_trl.generation.completions import generate_completions
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.processor import Decoding
from visp_trl.scoring.mix import RewardMix, or_none

Rewards = list[float | None]
"""One for each post, or None where no reward applies."""


def single_samples(
    reader: PromptEncoder, reward: RewardMix | None, rows: Sequence[Row], seed: int, precision: str
) -> tuple[dict[str, float], list[str], Rewards]:
    """Figures for one plain sample (temperature 1, no top-k) for each post, the samples, and their rewards."""
    comments = generate_completions(reader, rows, Decoding(k=1), seed, precision)
    prompts = [reader.processor.prompt(row) for row in rows]
    totals = reward.score(rows, prompts, comments.texts, comments.ids).total if reward else [np.nan] * len(rows)
    figures = {}
    if known := [score for score in totals if not np.isnan(score)]:
        error = np.std(known) / np.sqrt(max(len(known) - 1, 1))
        figures = {"reward": float(np.mean(known)), "reward_standard_error": float(error)}
    figures |= {key: value for key, value in variety(comments.texts).items() if key != "distinct_1"}
    figures["length"] = float(np.mean([len(ids) for ids in comments.ids]))
    return defined(figures), comments.texts, [or_none(score) for score in totals]


def reward_lead(own: Rewards, other: Rewards, seed: int) -> dict[str, Any] | None:
    """The mean goes `from` the other's `to` its own, on the posts where both have a reward."""
    ours, theirs = mean_of_known(own), mean_of_known(other)
    if not (lead := paired(ours, theirs, resample_counts(len(own), seed))):
        return None
    both = ours.covered & theirs.covered
    return {"from": theirs.value(both), "to": ours.value(both)} | lead
