"""The RL algorithms. Each is one file here, which `--algorithm` offers by its name. No other file lists them.

A file gives `ALGORITHM`, the `Algorithm` of settings/algorithms.py with its defaults and needs, and the two functions
of `AlgorithmModule`. grpo.py is the one to copy.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor

from visp_trl.policies.interface import PolicyOutput
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout


class AlgorithmModule(Protocol):
    """The functions of an algorithm's file."""

    def prepare(self, rollouts: Sequence[Rollout], args: PPOConfig, total: Callable[[Tensor], Tensor]) -> list[Rollout]:
        """Decide what a step trains on. It is called once for each sampling, without gradients.

        Args:
            rollouts: One for each of this process's micro-batches.
            args: The trainer's config.
            total: Sums a tensor over all processes.

        Returns:
            The rollouts, with `loss_mask`, `advantages` and `returns` replaced as `update` needs them.
        """

    def update(self, rollout: Rollout, outputs: PolicyOutput, args: PPOConfig) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute the loss of one micro-batch. It is called in each of the `num_passes` steps on a rollout.

        Args:
            rollout: One of those that `prepare` returned.
            outputs: The current policy's scores of the rollout's completions, with gradients.
            args: The trainer's config.

        Returns:
            The scalar loss, and scalars for the log by their names.
        """


def load_algorithm(name: str) -> AlgorithmModule:
    return cast(AlgorithmModule, import_module(f"{__name__}.{name}"))
