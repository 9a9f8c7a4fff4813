"""Train the weights of auxiliary losses that are modules."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainerCallback

from visp_trl.errors import UserError
from visp_trl.trainers.aux_losses import AuxLoss
from visp_trl.trainers.checkpoints import LOSS_OPTIMIZER

_FILE = "losses.safetensors"


class LossWeights(TrainerCallback):
    """They follow the policy's kind of optimizer and its learning rate.

    Their optimizer is a second one, so the policy's files are the same with and without them.
    """

    def __init__(self, losses: Sequence[AuxLoss], trainer: Any) -> None:
        self.trainer, args = trainer, trainer.args
        # By place, since a loss's name may hold a dot.
        self.modules = nn.ModuleList(loss.module for loss in losses if loss.module is not None).to(args.device)
        of_policy = set(trainer.model.parameters())
        named = {
            name: weight
            for name, weight in self.modules.named_parameters()
            if weight.requires_grad and weight not in of_policy
        }
        self.weights = list(named.values())
        self.optimizer = None
        if named:
            decayed = set(trainer.get_decay_parameter_names(self.modules))
            groups = [
                {"params": [weight], "weight_decay": args.weight_decay * (name in decayed)}
                for name, weight in named.items()
            ]
            optimizer_class, options = trainer.get_optimizer_cls_and_kwargs(args, self.modules)
            self.optimizer = optimizer_class(groups, **options)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.modules.zero_grad()
        _copy_from_first_process([*self.weights, *self.modules.buffers()])

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.optimizer and self._average_gradients():
            for group in self.optimizer.param_groups:
                group["lr"] = self.trainer.optimizer.param_groups[0]["lr"]
            scaler = self.trainer.accelerator.scaler or torch.amp.GradScaler(enabled=False)
            scaler.unscale_(self.optimizer)
            if args.max_grad_norm > 0:
                nn.utils.clip_grad_norm_(self.weights, args.max_grad_norm)
            scaler.step(self.optimizer)
            self.optimizer.zero_grad()
        _copy_from_first_process(list(self.modules.buffers()))

    def _average_gradients(self) -> bool:
        """Whether there are any. A weight that no process used keeps none, and so does not decay."""
        users = self.trainer.total(torch.tensor([weight.grad is not None for weight in self.weights]).int()).tolist()
        for weight, count in zip(self.weights, users, strict=True):
            if count:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = self.trainer.accelerator.reduce(gradient, "mean")
        return any(users)

    def save(self, checkpoint: Path) -> None:
        if state := self.modules.state_dict():
            # Copies, as safetensors refuses tied weights.
            save_file({name: values.contiguous().clone() for name, values in state.items()}, checkpoint / _FILE)
        if self.optimizer:
            torch.save(self.optimizer.state_dict(), checkpoint / LOSS_OPTIMIZER)

    def load(self, checkpoint: Path) -> None:
        """Format 1 has neither file, as it did not train these weights, and a finished stage has no optimizer."""
        if (checkpoint / _FILE).exists():
            try:
                self.modules.load_state_dict(load_file(checkpoint / _FILE))
            except RuntimeError as error:
                raise UserError(f"{checkpoint} holds the weights of other auxiliary losses than these.") from error
        if self.optimizer and (checkpoint / LOSS_OPTIMIZER).exists():
            self.optimizer.load_state_dict(torch.load(checkpoint / LOSS_OPTIMIZER, "cpu", weights_only=True))


def _copy_from_first_process(tensors: Sequence[Tensor]) -> None:
    """A lazy layer has no values yet. It draws them later, from a generator that all processes seed alike."""
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor):
            tensor.data.copy_(broadcast(tensor.data))
