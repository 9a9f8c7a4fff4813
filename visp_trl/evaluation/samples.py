"""The reward and variety of a policy's own distribution, with no ranking to flatter it."""

from collections.abc import Sequence

import numpy as np

from visp_trl.data.rows import Row
from visp_trl.evaluation.diversity import commonest_opening, distinct_n
from visp_trl.generation.writing import write_comments
from visp_trl.models.collation import PromptCollator
from visp_trl.models.processor import Decoding
from visp_trl.scoring.mix import RewardMix


def single_sample_metrics(
    collator: PromptCollator, reward: RewardMix, rows: Sequence[Row], seed: int, precision: str
) -> tuple[dict[str, float], list[str]]:
    """Figures for one plain sample (temperature 1, no top-k) for each post, and the samples."""
    comments = write_comments(collator, rows, Decoding(k=1), seed, precision)
    prompts = [collator.processor.prompt(row) for row in rows]
    scores = np.asarray(reward.score(rows, prompts, comments.texts, comments.ids).total)
    figures = {
        "reward": float(scores.mean()),
        "reward_standard_error": float(scores.std() / np.sqrt(max(len(scores) - 1, 1))),
        "distinct_2": distinct_n(comments.texts, 2),
        "commonest_opening": commonest_opening(comments.texts)[1],
        "length": float(np.mean([len(ids) for ids in comments.ids])),
    }
    return figures, comments.texts
