"""The second stage's algorithms. They share the rollout, and each gives two functions."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from visp_trl.trainers.algorithms import best_of_n, dpo, grpo, ppo
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout


class Algorithm(Protocol):
    def prepare(self, rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> None:
        """Say what each of a step's rollouts trains on. `total` sums over processes."""

    def update(self, rollout: Rollout, outputs: Any, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and figures for the log."""


ALGORITHMS: dict[str, Algorithm] = {"ppo": ppo, "grpo": grpo, "dpo": dpo, "best_of_n": best_of_n}
