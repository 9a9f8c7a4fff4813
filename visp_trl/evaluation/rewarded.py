"""The reward of unranked comments, post by post, so that two sets of them can be paired."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.evaluation.cheating import variety
from visp_trl.evaluation.statistics import Values, defined
from visp_trl.generation.completions import generate_completions
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.processor import Decoding
from visp_trl.scoring.mix import RewardMix, or_none


class Samples(NamedTuple):
    """One unranked completion for each example, with the metrics of them all."""

    values: Values
    texts: list[str]
    rewards: list[float | None]
    """None where no reward applies."""


def single_samples(
    reader: PromptEncoder, reward: RewardMix | None, rows: Sequence[Row], seed: int, precision: str
) -> Samples:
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
    return Samples(defined(figures), comments.texts, [or_none(score) for score in totals])
