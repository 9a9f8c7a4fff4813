"""Rewards run before a step's update, so a run can save and stop wherever one fails or hangs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from visp_trl.runtime import derive_seed, separate_randomness
from visp_trl.scoring.mix import RewardMix, Scores
from visp_trl.trainers.stopping import Abandoned, StopSignals


class Outcome(NamedTuple):
    """In how many processes a call of the rewards went wrong, in each way."""

    failed: int = 0
    abandoned: int = 0
    skipped: int = 0
    """A signal had come before the call."""


class RewardStop(BaseException):
    """Raised in every process at once, to leave `Trainer`'s loop."""

    def __init__(self, outcome: Outcome, error: BaseException | None, validating: bool) -> None:
        self.outcome, self.error, self.validating = outcome, error, validating


@dataclass(frozen=True)
class GuardedMix(RewardMix):
    guard: "RewardGuard"

    def score(self, *args: Any, **options: Any) -> Scores:
        return self.guard(partial(super().score, *args, **options))


class RewardGuard:
    """Every process must score equally often, since after each call they agree on whether to go on."""

    def __init__(self, trainer: Any, signals: StopSignals) -> None:
        self.trainer, self.signals = trainer, signals
        self.validating = False
        self.calls: Counter[tuple[int, bool]] = Counter()

    def __call__(self, score: Callable[[], Scores]) -> Scores:
        if not self.trainer.is_in_train:
            return score()
        outcome, error = Outcome(skipped=1), None
        if not self.signals.requested:
            try:
                with self._own_randomness():
                    scores = self.signals.call(score)
                outcome = Outcome()
            except Abandoned:
                outcome = Outcome(abandoned=1)
            except (Exception, SystemExit) as raised:
                outcome, error = Outcome(failed=1), raised
        if stop := self.agree(outcome, error):
            raise stop
        return scores

    def agree(self, own: Outcome, error: BaseException | None = None) -> RewardStop | None:
        outcome = Outcome(*self.trainer.total(torch.tensor(own)).tolist())
        return RewardStop(outcome, error, self.validating) if any(outcome) else None

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """A reward that draws random numbers gets the same ones in a resumed run, and takes none of training's."""
        args, moment = self.trainer.args, (self.trainer.state.global_step, self.validating)
        self.calls[moment] += 1
        # Every process validates on the same rows, and all must get the same figures.
        seed = derive_seed(args.seed, *moment, self.calls[moment], 0 if self.validating else args.process_index)
        with separate_randomness(seed):
            yield
