"""Log a step's rollouts: metrics over all processes, and a few sampled completions."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object

from visp_trl.evaluation.diversity import commonest_opening, distinct_n
from visp_trl.scoring.weighted_sum import or_none
from visp_trl.trainers.callbacks import StepLog
from visp_trl.trainers.rollout import Rollout

logger = logging.getLogger(__name__)

_COLLAPSE_SHARE = 0.5
_COLLAPSE_MIN_CANDIDATES = 8
_PROMPTS_KEPT = 4


class RolloutLog(StepLog):
    """The file of sampled completions. It also warns, once, if they are nearly all the same."""

    warned = False

    def record(self, rollouts: Sequence[Rollout], step: int, writes: bool) -> dict[str, float]:
        """Log samples, and return the metrics. An undefined one is NaN, so that all processes give the same names."""
        examples = gather_object([example for rollout in rollouts for example in _logged_rows(rollout)])
        logged = gather_object([rollout.scores.metrics for rollout in rollouts])
        tied = gather_object([is_tied for rollout in rollouts for is_tied in rollout.is_tied.tolist()])
        candidates = [candidate for example in examples for candidate in example["candidates"]]
        texts = [candidate["text"] for candidate in candidates]
        if writes:
            self.append(step, examples[:_PROMPTS_KEPT])
            self._warn_of_collapse(texts)
        tokens = sum(candidate["tokens"] for candidate in candidates)
        summary = {name: _mean(values.get(name) for values in logged) for metrics in logged for name in metrics}
        summary |= {
            "reward": _mean(candidate["reward"] for candidate in candidates),
            "tied_prompts": fmean(tied),
            "kl": fmean(candidate["kl"] for candidate in candidates),
            "entropy": -sum(candidate["logprob"] for candidate in candidates) / tokens,
            "length": tokens / len(candidates),
            "distinct_2": distinct_n(texts, 2),
            "commonest_opening": commonest_opening(texts),
        }
        for name in candidates[0]["rewards"]:
            summary[f"reward/{name}"] = _mean(candidate["rewards"][name] for candidate in candidates)
        return summary

    def _warn_of_collapse(self, texts: list[str]) -> None:
        text, count = Counter(texts).most_common(1)[0]
        if not self.warned and len(texts) >= _COLLAPSE_MIN_CANDIDATES and count > _COLLAPSE_SHARE * len(texts):
            self.warned = True
            logger.warning(
                "The policy is collapsing: %d of %d candidates are %r. "
                "Raise --ppo_kl_coef, or lower --ppo_learning_rate.",
                *(count, len(texts), text),
            )


def _mean(values: Iterable[float | None]) -> float:
    given = [value for value in values if value is not None]
    return fmean(given) if given else math.nan


def _logged_rows(rollout: Rollout) -> list[dict[str, Any]]:
    sums = torch.stack([rollout.kl, rollout.logprobs, rollout.candidates.mask.float()], dim=-1).sum(2).flatten(0, 1)
    scores, texts = rollout.scores, [text for group in rollout.texts for text in group]
    candidates = [
        {name: cells[index] for name, cells in scores.extras.items()}
        | {"text": text, "reward": or_none(scores.total[index]), "kl": kl, "logprob": logprob, "tokens": int(tokens)}
        | {"rewards": {name: or_none(part[index]) for name, part in scores.parts.items()}}
        for index, (text, (kl, logprob, tokens)) in enumerate(zip(texts, sums.tolist(), strict=True))
    ]
    k = len(rollout.texts[0])
    return [
        {"id": row.get("id"), "target": row.get("target"), "candidates": candidates[position * k : (position + 1) * k]}
        for position, row in enumerate(rollout.rows)
    ]
