"""Metrics of a policy's unranked samples: their reward, variety and length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.evaluation.cheating import variety
from visp_trl.evaluation.statistics import Values, defined
from visp_trl.generation.completions import generate_completions
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.processor import Decoding
from visp_trl.scoring.weighted_sum import WeightedSum, or_none


class Samples(NamedTuple):
    """One unranked completion for each example, with the metrics of them all."""

    values: Values
    texts: list[str]
    rewards: list[float | None]
    """None where no reward applies."""


def single_samples(
    encoder: PromptEncoder, reward: WeightedSum | None, rows: Sequence[Row], seed: int, precision: str
) -> Samples:
    """Draw one plain sample (temperature 1, no top-k) for each row, and score it with `reward`, if there is one."""
    completions = generate_completions(encoder, rows, Decoding(k=1), seed, precision)
    prompts = [encoder.processor.prompt(row) for row in rows]
    totals = reward.score(rows, prompts, completions.texts, completions.ids).total if reward else [np.nan] * len(rows)
    values = {}
    if known := [score for score in totals if not np.isnan(score)]:
        error = np.std(known) / np.sqrt(max(len(known) - 1, 1))
        values = {"reward": float(np.mean(known)), "reward_standard_error": float(error)}
    values |= {key: value for key, value in variety(completions.texts).items() if key != "distinct_1"}
    values["length"] = float(np.mean([len(ids) for ids in completions.ids]))
    return Samples(defined(values), completions.texts, [or_none(score) for score in totals])
