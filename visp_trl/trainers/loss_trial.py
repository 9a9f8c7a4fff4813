"""Try auxiliary losses on one micro-batch, so that a faulty one is found before anything trains."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.runtime import autocast
from visp_trl.trainers.aux_losses import AuxLoss
from visp_trl.trainers.ppo import PPOTrainer
from visp_trl.trainers.rollout import Rollout


def stand_in(completions: Sequence[str], **_: Any) -> list[float]:
    """The run's own rewards may not be trained yet, or may cost money."""
    return [(place + 1) / len(completions) for place in range(len(completions))]


class _TrialRollout(Rollout):
    @property
    def reward_parts(self) -> dict[str, Tensor]:
        """The stand-in answers to any reward's name."""
        return defaultdict(lambda: self.rewards, super().reward_parts)


class LossTrial(PPOTrainer):
    """Give it a policy that is thrown away afterwards. It takes no step, and tries copies of losses with weights."""

    caches_pictures = False  # a picture's states depend, in their last bits, on its batch

    def __init__(self, *args: Any, aux_losses: Sequence[AuxLoss], **options: Any) -> None:
        self.tried = [loss if loss.module is None else copy.deepcopy(loss) for loss in aux_losses]
        super().__init__(*args, reward=stand_in, aux_losses=self.tried, **options)

    def run(self, rows: Sequence[Row]) -> None:
        (rollout,) = self.collect_rollouts([self.data_collator(rows)])
        rollout.__class__ = _TrialRollout
        with torch.no_grad(), autocast(self.args.device, self.args.precision):
            computed = self.model(**rollout.model_inputs)
        for loss in self.tried:
            with torch.enable_grad():
                # Gradients stop at these, so the policy needs no backward pass.
                leaves = {name: value.detach().float().requires_grad_() for name, value in computed.items()}
                outputs = type(computed)(**{name: leaf.clone() for name, leaf in leaves.items()})
                value = loss(rollout, outputs)
                if not loss.has_gradient(value, outputs, self.model):
                    raise loss.without_gradient()
                with loss.blamed():
                    gradients = torch.autograd.grad(value, list(leaves.values()), allow_unused=True)
            if not all(tensor.isfinite().all() for tensor in (value, *gradients) if tensor is not None):
                raise UserError(
                    f"The auxiliary loss `{loss.name}` or its gradient is not finite: its value is {value.item()}. "
                    "Per-token tensors are 0 at padding, so look for a division by 0, or a root or logarithm of it."
                )
