"""What the logs say about a step's rollouts, over all processes."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from accelerate.utils import gather_object

from visp_trl.evaluation.diversity import commonest_opening, distinct_n
from visp_trl.trainers.callbacks import StepLog
from visp_trl.trainers.rollout import Rollout

logger = logging.getLogger(__name__)

_COLLAPSE_SHARE = 0.5
_COLLAPSE_MIN_CANDIDATES = 8
_PROMPTS_KEPT = 4


class RolloutLog:
    def __init__(self, samples: StepLog) -> None:
        self.samples = samples
        self.warned = False

    def record(self, rollouts: Sequence[Rollout], step: int, writes: bool) -> dict[str, float]:
        posts = gather_object([post for rollout in rollouts for post in _posts(rollout)])
        candidates = [candidate for post in posts for candidate in post["candidates"]]
        texts = [candidate["text"] for candidate in candidates]
        if writes:
            self.samples.append(step, posts[:_PROMPTS_KEPT])
            self._warn_of_collapse(texts)
        tokens = sum(candidate["tokens"] for candidate in candidates)
        figures = {
            "reward": fmean(candidate["reward"] for candidate in candidates),
            "kl": fmean(candidate["kl"] for candidate in candidates),
            "entropy": -sum(candidate["logprob"] for candidate in candidates) / tokens,
            "length": tokens / len(candidates),
            "distinct_2": distinct_n(texts, 2),
            "commonest_opening": commonest_opening(texts)[1],
        }
        for name in candidates[0]["rewards"]:
            scores = [candidate["rewards"][name] for candidate in candidates if candidate["rewards"][name] is not None]
            figures[f"reward/{name}"] = fmean(scores) if scores else math.nan
        return figures

    def _warn_of_collapse(self, texts: list[str]) -> None:
        text, count = Counter(texts).most_common(1)[0]
        if not self.warned and len(texts) >= _COLLAPSE_MIN_CANDIDATES and count > _COLLAPSE_SHARE * len(texts):
            self.warned = True
            logger.warning(
                "The policy is collapsing: %d of %d candidates are %r. "
                "Raise --ppo_kl_coef, or lower --ppo_learning_rate.",
                *(count, len(texts), text),
            )


def _posts(rollout: Rollout) -> list[dict[str, Any]]:
    columns = {
        "text": rollout.texts,
        "reward": rollout.rewards.tolist(),
        "kl": rollout.kl.sum(-1).tolist(),
        "logprob": rollout.logprobs.sum(-1).tolist(),
        "tokens": rollout.candidates.mask.sum(-1).tolist(),
    }
    parts = {name: scores.tolist() for name, scores in rollout.reward_parts.items()}

    def candidate(post: int, index: int) -> dict[str, Any]:
        own = {name: scores[post][index] for name, scores in parts.items()}
        rewards = {name: None if math.isnan(score) else score for name, score in own.items()}
        return {name: column[post][index] for name, column in columns.items()} | {"rewards": rewards}

    return [
        {
            "id": row.get("id"),
            "target": row["target"],
            "candidates": [candidate(post, index) for index in range(len(texts))],
        }
        for post, (row, texts) in enumerate(zip(rollout.rows, rollout.texts, strict=True))
    ]
