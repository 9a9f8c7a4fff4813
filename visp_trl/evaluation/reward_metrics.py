"""Rewards as metrics. One that checks a held-out answer is the task's own measure, and a report opens with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from visp_trl.data.rows import Row
from visp_trl.evaluation.statistics import MetricStats, mean_of_known
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.inference import held_out_columns, tokens_for_rewards
from visp_trl.scoring.weighted_sum import WeightedSum

REWARD_PREFIX = "reward/"
"""A reward's metric is keyed by this and its name, as in `metrics.jsonl`."""

_NO_ANSWER = {"id", "split", "image", "images", "prompt"}


@dataclass(frozen=True)
class RewardMetrics:
    """Scores a system with each reward of a sum, apart and unweighted."""

    rewards: WeightedSum
    columns: dict[str, list[str]]
    """By each reward's name, the held-out columns that it reads, if any."""
    prompt_of: Callable[[Row], Any]
    """Gives a row's prompt as rewards get it."""
    processor: PolicyProcessor | None = None
    """The model's. Prediction files have none."""

    @classmethod
    def of_model(
        cls, rewards: WeightedSum | None, processor: PolicyProcessor, rows: Sequence[Row], *, always: bool = False
    ) -> Self | None:
        """The rewards as metrics, if one reads a column of the `rows` that the model is not shown, or `always`."""
        if not rewards:
            return None
        columns = {reward.name: _answers(held_out_columns(reward, processor, rows), rows) for reward in rewards.rewards}
        return cls(rewards, columns, processor.reward_prompt, processor) if always or any(columns.values()) else None

    @classmethod
    def of_files(
        cls, rewards: WeightedSum, rows: Sequence[Row], prompt_of: Callable[[Row], Any], shown: Sequence[str]
    ) -> Self:
        """The rewards as metrics for files of predictions, whose prompts had the columns `shown`."""
        reads = {reward.name: reward.function.reads.without(shown) for reward in rewards.rewards}
        columns = {name: _answers([*read.required, *read.optional], rows) for name, read in reads.items()}
        return cls(rewards, columns, prompt_of)

    @property
    def answer_columns(self) -> list[str]:
        """The held-out columns that any of the rewards reads."""
        return list(dict.fromkeys(name for names in self.columns.values() for name in names))

    def __call__(self, rows: Sequence[Row], texts: Sequence[str]) -> dict[str, MetricStats]:
        """Each reward's metric for one completion to each row. It covers the rows to which the reward applies."""
        prompts, tokens = list(map(self.prompt_of, rows)), tokens_for_rewards(texts, self.processor)
        by_reward = self.rewards.score(rows, prompts, texts, tokens).parts
        return {REWARD_PREFIX + name: mean_of_known(scores) for name, scores in by_reward.items()}


def _answers(read: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Those of the columns `read` that can hold an answer, in the table's order."""
    columns = dict.fromkeys(name for row in rows for name in row)
    return [name for name in columns if name in read and name not in _NO_ANSWER]
