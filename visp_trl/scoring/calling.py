"""What TRL gives a reward beside the data: an event loop, a trainer's state and two logging hooks."""

import asyncio
import inspect
import os
import threading
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future
from functools import cache
from statistics import fmean
from typing import Any

from transformers import TrainerState

from visp_trl.errors import UserError


class RewardLog:
    """What rewards log through `log_metric` and `log_extra`, over several calls."""

    def __init__(self, completions: int) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)
        self.columns: dict[str, list[Any]] = defaultdict(lambda: [None] * completions)

    def hooks(self, start: int, count: int, trainer_state: TrainerState | None) -> dict[str, Any]:
        """The keywords for one call, on `count` completions from `start`."""
        pending: dict[str, int] = defaultdict(int)

        def log_metric(name: str, value: float) -> None:
            self.values[name].append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            cells, done = values.tolist() if hasattr(values, "tolist") else list(values), pending[column] % count
            if done + len(cells) > count:
                raise UserError(f"log_extra got {done + len(cells)} values of `{column}` for {count} completions.")
            self.columns[column][start + done : start + done + len(cells)] = cells
            pending[column] += len(cells)

        # Outside training it is step 0 of 1, so that a schedule can divide by `max_steps`.
        state = trainer_state or TrainerState(epoch=0, max_steps=1, num_train_epochs=1)
        return {"trainer_state": state, "log_metric": log_metric, "log_extra": log_extra}

    def means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values.items()}


def started(result: Any) -> Any:
    """An async reward's result is set running, so that several can wait at once. Any other is left as it is."""
    if not inspect.isawaitable(result):
        return result
    return asyncio.run_coroutine_threadsafe(_await(result), _event_loop(os.getpid()))


def finished(result: Any) -> Any:
    return result.result() if isinstance(result, Future) else result


async def _await(result: Awaitable[Any]) -> Any:
    return await result


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a reward's client or semaphore belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
