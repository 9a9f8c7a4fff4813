"""The reference policy π_ref: a moving average of the policy."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.optim.swa_utils import get_ema_multi_avg_fn
from transformers import TrainerCallback

from visp_trl.errors import UserError
from visp_trl.policies.interface import PolicyOutput

_FILE = "reference.safetensors"


class MovingAverageReference(TrainerCallback):
    """Runs the policy with averaged weights. It holds the trained ones alone, and shares all that is frozen.

    It stays in fp32: in bf16, an average with momentum 0.999 would never move.
    """

    def __init__(self, policy: torch.nn.Module, momentum: float) -> None:
        self.policy, self.momentum = policy, momentum
        self.weights = {name: weight.to(torch.float32, copy=True) for name, weight in self._trained().items()}

    def _trained(self) -> dict[str, torch.Tensor]:
        return {name: weight.detach() for name, weight in self.policy.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def __call__(self, **inputs: Any) -> PolicyOutput:
        return torch.func.functional_call(self.policy, self.weights, kwargs=inputs)

    def update(self) -> None:
        """θ_ref ← m·θ_ref + (1 - m)·θ"""
        if self.momentum < 1:
            current = [weight.float() for weight in self._trained().values()]
            get_ema_multi_avg_fn(self.momentum)(list(self.weights.values()), current, None)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.update()

    def save(self, folder: Path) -> None:
        save_file(self.weights, folder / _FILE)

    def load(self, folder: Path) -> None:
        saved = load_file(folder / _FILE) if (folder / _FILE).exists() else {}
        if saved.keys() != self.weights.keys():
            raise UserError(f"{folder} does not hold this run's reference model.")
        for name, weight in self.weights.items():
            weight.copy_(saved[name])
