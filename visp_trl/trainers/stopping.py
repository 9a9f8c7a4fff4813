"""Stop on Ctrl-C or SIGTERM at a point from which a run can go on, even while a reward hangs.

`StopSignals` hears the signals. `RewardGuard` runs the rewards under it, and stops all processes together.
"""

import logging
import os
import signal
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from visp_trl.runtime import derive_seed, separate_randomness
from visp_trl.scoring.weighted_sum import Scores, WeightedSum

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SECONDS_TO_UNWIND = 2  # `accelerate launch` kills its child after 5


class Abandoned(BaseException):
    """Raised inside a call that a signal cuts short. `except Exception` in a user's code does not catch it."""


class StopSignals:
    """Listens for Ctrl-C and SIGTERM. The first signal sets `requested`, and a second Ctrl-C stops at once.

    If an abandoned call does not return, because it is stuck in native code or catches everything, another thread
    calls `rescue` and ends the process.
    """

    def __init__(self, rescue: Callable[[], None] = lambda: None) -> None:
        self.rescue = rescue
        self.requested = False
        self._may_raise = self._in_call = False
        self._leaving = threading.Lock()

    def call(self, function: Callable[[], Result]) -> Result:
        """Call `function`, which a signal may cut short with `Abandoned`."""
        try:
            try:
                self._in_call = self._may_raise = True
                return function()
            finally:
                self._may_raise = False
        finally:
            with self._leaving:
                self._in_call = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.requested = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        # Python's handler waits for the main thread, but the signal's number reaches this socket at once.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(reader, done), daemon=True)
        watcher.start()
        handlers = {number: signal.signal(number, self._handle) for number in _SIGNALS}
        wakeup = signal.set_wakeup_fd(writer.fileno())
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            for number, handler in handlers.items():
                signal.signal(number, handler)
            done.set()
            writer.shutdown(socket.SHUT_WR)
            watcher.join()
            reader.close()
            writer.close()

    def _handle(self, number: int, frame: Any) -> None:
        if not self.requested:
            self.requested = True
            logger.warning("Saving a checkpoint, then stopping. Press Ctrl-C again to stop without it.")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt
        if self._may_raise:
            self._may_raise = False
            raise Abandoned

    def _watch(self, reader: socket.socket, done: threading.Event) -> None:
        while (number := reader.recv(1)) and number[0] not in _SIGNALS:
            pass
        while not done.wait(_SECONDS_TO_UNWIND):
            with self._leaving:
                if self._in_call:
                    try:
                        self.rescue()
                    finally:
                        os._exit(130)


def leave_process_group(worker: int) -> None:
    """Shield a loader's worker from the launcher's signal. Its death would end the run before it has saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def _forget_in_child() -> None:
    """Reset the handlers in a worker that a reward forks: a signal to it is no request to stop training."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopSignals):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.SIG_IGN)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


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


class RewardGuard:
    """Runs the rewards, and has all processes agree after each call whether to go on. All must score equally often."""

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
                with self._reward_randomness():
                    scores = self.signals.call(score)
                outcome = Outcome()
            except Abandoned:
                outcome = Outcome(abandoned=1)
            except (Exception, SystemExit) as raised:
                outcome, error = Outcome(failed=1), raised
        if stop := self.agree(outcome, error):
            raise stop
        return scores

    def agree(self, local: Outcome, error: BaseException | None = None) -> RewardStop | None:
        outcome = Outcome(*self.trainer.total(torch.tensor(local)).tolist())
        return RewardStop(outcome, error, self.validating) if any(outcome) else None

    @contextmanager
    def _reward_randomness(self) -> Iterator[None]:
        """Seed a reward's random numbers, so that they repeat in a resumed run and take none of training's."""
        args, moment = self.trainer.args, (self.trainer.state.global_step, self.validating)
        self.calls[moment] += 1
        # Every process validates on the same rows, and all must get the same figures.
        seed = derive_seed(args.seed, *moment, self.calls[moment], 0 if self.validating else args.process_index)
        with separate_randomness(seed):
            yield


@dataclass(frozen=True)
class GuardedSum(WeightedSum):
    """A weighted sum of rewards. If it fails in training, or a signal comes while it runs, the run saves and stops."""

    guard: RewardGuard

    def score(self, *args: Any, **options: Any) -> Scores:
        return self.guard(partial(super().score, *args, **options))
