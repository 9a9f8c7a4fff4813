"""The order of training batches: a function of the seed and the step alone, so a resumed run repeats it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from visp_trl.runtime import derive_seed

_WINDOWS_SORTED_TOGETHER = 50


@dataclass
class WindowSampler:
    """Yields this process's micro-batches. A window is the rows of one optimizer step, over all processes.

    Every window is full: an epoch's last is filled from its first rows. So no process waits for another, and a
    window is the same however it is divided among processes and accumulation steps.
    """

    rows: int
    batch_size: int
    accumulation: int
    rank: int
    processes: int
    seed: int
    current_step: Callable[[], int]
    repeats: int = 1
    lengths: Sequence[int] | None = None
    """Given, rows of similar length share a window."""

    @property
    def window(self) -> int:
        return self.batch_size * self.accumulation * self.processes

    @property
    def windows(self) -> int:
        return math.ceil(self.rows / self.window)

    def __len__(self) -> int:
        return self.windows * self.repeats * self.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        epoch = self.current_step() // (self.windows * self.repeats)
        random = np.random.default_rng(derive_seed(self.seed, epoch))
        order = np.resize(random.permutation(self.rows), self.windows * self.window)
        if self.lengths is not None:
            group = np.arange(len(order)) // (self.window * _WINDOWS_SORTED_TOGETHER)
            order = order[np.lexsort((np.asarray(self.lengths)[order], group))]
            order = random.permutation(order.reshape(self.windows, -1))
        for window in order.reshape(self.windows, self.processes, self.accumulation, self.batch_size):
            for _ in range(self.repeats):
                yield from window[self.rank].tolist()
