"""Treat rewards that differ only by rounding as equal, and stop an RL stage in which they always are."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME

from visp_trl.errors import UserError
from visp_trl.migrations.formats import logged_rewards
from visp_trl.scoring.weighted_sum import Scores, WeightedReward
from visp_trl.storage import STAMP, read_json, write_json
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

logger = logging.getLogger(__name__)

_FILE = "ties.json"
_RELATIVE_ROUNDING = 5e-7  # a few of fp32's last places
_ABSOLUTE_ROUNDING = 1e-12  # what fp64 leaves of terms that cancel
_ROLLOUTS_OF_A_TRIAL = 4


class Total(NamedTuple):
    """A completion's weighted reward, NaN if it has none, and how far rounding may have moved it."""

    value: float
    rounding: float


def totals_of(scores: Scores, rewards: Sequence[WeightedReward]) -> list[Total]:
    """Each completion's total. A sum is rounded as coarsely as its terms, however near to 0 it is."""
    totals = []
    for index, value in enumerate(scores.total):
        terms = [abs(reward.weight * scores.parts[reward.name][index]) for reward in rewards]
        size = sum(term for term in terms if not math.isnan(term))
        totals.append(Total(value, max(_RELATIVE_ROUNDING * size, _ABSOLUTE_ROUNDING)))
    return totals


def settled(totals: Sequence[Total]) -> list[float]:
    """The values, where those within rounding of each other all take the lowest."""
    values, lowest = [total.value for total in totals], None
    for total, index in sorted((total, index) for index, total in enumerate(totals) if not math.isnan(total.value)):
        if lowest is None or total.value - lowest.value > max(total.rounding, lowest.rounding):
            lowest = total
        values[index] = lowest.value
    return values


def all_tie(values: Sequence[float]) -> bool:
    return len({value for value in values if not math.isnan(value)}) < 2


class UninformativeReward(UserError):
    """The stage had nothing to learn from."""


class TieWatch:
    """Tracks whether the rewards have told any completions apart in this stage. It is the same in every process."""

    def __init__(self, rewards: Sequence[WeightedReward], args: PPOConfig) -> None:
        self.rewards, self.args = rewards, args
        self.reset()

    def reset(self) -> None:
        self.rollouts = 0
        self.told_apart = self.all_zero = False
        self.scoring: set[str] = set()
        """The rewards that have given a score."""
        self.first: Total | None = None

    def observe(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Settle the ties of a step's rollouts, among each prompt's completions, or for k = 1 among the step's."""
        local = [total for rollout in rollouts for total in totals_of(rollout.scores, self.rewards)]
        totals = gather_object(local)
        size = self.args.k if self.args.k > 1 else len(totals)
        groups = [settled(totals[start : start + size]) for start in range(0, len(totals), size)]
        values = [value for group in groups for value in group]
        tied = [tie for tie in map(all_tie, groups) for _ in range(size)]
        self._record(totals, any_differ=not all(tied))
        parts = [part for rollout in rollouts for part in rollout.scores.parts.items()]
        self.scoring.update(gather_object([name for name, scores in parts if not all(map(math.isnan, scores))]))
        start, observed = self.args.process_index * len(local), []
        for rollout in rollouts:
            span = slice(start, start := start + rollout.rewards.numel())
            rewards = rollout.rewards.new_tensor(values[span]).view_as(rollout.rewards)
            is_tied = rollout.is_tied.new_tensor(tied[span][:: self.args.k])
            # Until then, all there is to follow is rounding in the KL, which Adam would magnify.
            mask = rollout.loss_mask & self.told_apart
            observed.append(
                replace(rollout, rewards=rewards, is_tied=is_tied, told_apart=self.told_apart, loss_mask=mask)
            )
        return observed

    def _record(self, totals: Sequence[Total], any_differ: bool) -> None:
        self.rollouts += 1
        self.told_apart |= any_differ
        if not (scored := [total for total in totals if not math.isnan(total.value)]):
            return
        is_zero = all(abs(total.value) <= total.rounding for total in scored)
        self.all_zero = is_zero and (self.all_zero or self.first is None)
        self.first = self.first or scored[0]
        # Without whitening, or with a value head, a lone completion is in effect compared with those of other steps.
        if self.args.k == 1 and (self.args.needs_value_head or not self.args.whiten_advantages):
            self.told_apart |= not all_tie(settled([self.first, *scored]))

    def check_patience(self) -> None:
        """Raise if `tie_patience` rollouts have taught nothing."""
        if self.rollouts >= self.args.tie_patience and (problem := self._unrated() or self._all_tied()):
            raise UninformativeReward(f"{problem} If it only seldom does, raise --ppo_tie_patience.")

    def check_result(self) -> None:
        """Raise if the finished stage taught nothing.

        A trial of a few steps is too short to show that equal scores would stay equal. But a user's own reward that is
        0 throughout is most likely broken, and so fails a trial too.
        """
        if not self.rollouts:
            return
        seems_broken = self.all_zero and any(reward.function.is_user_code for reward in self.rewards)
        tied, is_excused = self._all_tied(), self.rollouts <= _ROLLOUTS_OF_A_TRIAL and not seems_broken
        if problem := self._unrated() or (None if is_excused else tied):
            raise UninformativeReward(problem)
        if tied:
            logger.warning("%s A longer stage would have been stopped.", tied)
        for reward in self._silent():
            logger.warning("The reward `%s` returned None for every completion, so it taught nothing.", reward.name)

    def _silent(self) -> list[WeightedReward]:
        return [reward for reward in self.rewards if reward.name not in self.scoring]

    def _unrated(self) -> str | None:
        """The complaint if no reward scored anything, or if a judge did not: unlike others, it always applies."""
        silent = [reward.name for reward in self._silent() if reward.function.always_applies or not self.scoring]
        if not silent:
            return None
        return (
            f"The reward `{' + '.join(silent)}` gave no completion a score in {self.rollouts} rollout(s), so it taught "
            "nothing. Try it with `visp score`, and mend it so that it scores completions."
        )

    def _all_tied(self) -> str | None:
        if self.told_apart:
            return None
        names = " + ".join(reward.name for reward in self.rewards)
        among = "a prompt's completions" if self.args.k > 1 else "a step's completions"
        cause = "was 0 throughout" if self.all_zero else f"gave {among} the same score"
        return (
            f"No reward told two completions apart in {self.rollouts} rollout(s): `{names}` {cause}, so it taught "
            "nothing. Try it with `visp score`, and mend it, or raise --ppo_k or --ppo_temperature, so that it tells "
            "them apart."
        )

    def save(self, checkpoint: Path) -> None:
        state = {"rollouts": self.rollouts, "told_apart": self.told_apart, "all_zero": self.all_zero}
        write_json(checkpoint / _FILE, {**STAMP, **state, "scoring": sorted(self.scoring), "first": self.first})

    def load(self, checkpoint: Path) -> None:
        if not (checkpoint / _FILE).exists():
            history = read_json(checkpoint / TRAINER_STATE_NAME)["log_history"]
            self.told_apart, self.scoring = logged_rewards(history, [reward.name for reward in self.rewards])
            return
        saved = read_json(checkpoint / _FILE)
        self.rollouts, self.told_apart, self.all_zero = saved["rollouts"], saved["told_apart"], saved["all_zero"]
        self.scoring, self.first = set(saved["scoring"]), saved["first"] and Total(*saved["first"])
