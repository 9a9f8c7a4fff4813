"""Rewards as metrics. One that checks a held-out answer is the task's own measure, and a report opens with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from transformers import TrainerState

from visp_trl.data.controls import control_column
from visp_trl.data.rows import Row
from visp_trl.evaluation.diversity import sample_metrics
from visp_trl.evaluation.statistics import MetricStats, Values, mean_of_known
from visp_trl.generation.completions import Completions, generate_completions
from visp_trl.generation.selection import rank
from visp_trl.policies.collation import PromptEncoder
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.scoring.inference import as_at_inference, held_out_columns, tokens_for_rewards
from visp_trl.scoring.weighted_sum import WeightedSum, or_none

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


def validate_on_rewards(
    encoder: PromptEncoder,
    reward: WeightedSum,
    ranker: WeightedSum | None,
    rows: Sequence[Row],
    state: TrainerState,
    seed: int,
) -> Values:
    """Score what a policy in training would return, were it saved now: `reward`, each `reward/NAME` and the variety.

    The `ranker` picks among a row's k completions. Without one, sampling writes a single completion.
    """
    processor, decoding = encoder.processor, encoder.processor.decoding
    if ranker is None and decoding.method == "sample":
        decoding = replace(decoding, k=1)
    rows = [row | {control_column(name): getattr(decoding, name) for name in processor.controls} for row in rows]
    prompts = list(map(processor.reward_prompt, rows))
    written = generate_completions(encoder, rows, decoding, seed, encoder.precision)
    ranked = rank(ranker if written.k > 1 else None, as_at_inference(rows, processor), prompts, written)
    places = [written.texts.index(best.text, index * written.k) for index, (best, *_) in enumerate(ranked)]
    returned = Completions([written.texts[place] for place in places], [written.ids[place] for place in places], 1)
    total, parts = reward.score(rows, prompts, returned.texts, returned.ids, trainer_state=state)
    means = {REWARD_PREFIX + name: float(np.nanmean(part)) for name, part in parts.items() if not np.isnan(part).all()}
    return sample_metrics(returned, list(map(or_none, total))) | means


def _answers(read: Sequence[str], rows: Sequence[Row]) -> list[str]:
    """Those of the columns `read` that can hold an answer, in the table's order."""
    columns = dict.fromkeys(name for row in rows for name in row)
    return [name for name in columns if name in read and name not in _NO_ANSWER]
