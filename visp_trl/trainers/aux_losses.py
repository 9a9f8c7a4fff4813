"""Losses that are added to PPO's."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from visp_trl.errors import UserError
from visp_trl.losses.contrastive import contrastive_loss
from visp_trl.losses.cross_entropy import cross_entropy
from visp_trl.losses.ranking import ranking_loss
from visp_trl.trainers.ppo_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

_TORCH = torch.__path__[0]


@dataclass(frozen=True)
class AuxLoss:
    """`function(rollout, outputs)` calls no model and returns a scalar: a mean over the micro-batch's prompts.

    If it is a module, or a module's method, that module's weights train too.
    """

    name: str
    function: Callable[[Rollout, Any], Tensor]
    weight: float = 1.0

    def __call__(self, rollout: Rollout, outputs: Any) -> Tensor:
        with self.blamed():
            value = self.function(rollout, outputs)
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError(f"The auxiliary loss `{self.name}` must return a scalar tensor.")
        return value

    @property
    def module(self) -> nn.Module | None:
        function = getattr(self.function, "func", self.function)  # of a `partial`
        owner = getattr(function, "__self__", function)
        return owner if isinstance(owner, nn.Module) else None

    def has_gradient(self, value: Tensor, outputs: Any, policy: nn.Module) -> bool:
        """Whether `value` leads back to anything that trains. `requires_grad` can be set on a mere number."""
        ends = {output.grad_fn for output in outputs.to_tuple()}
        waiting, seen = list[Any]([value.grad_fn]), set[Any]([None])
        leaves = {value}
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            if node in ends:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            leaves.add(getattr(node, "variable", value))
        modules = [policy] if self.module is None else [policy, self.module]
        return any(weight.requires_grad and weight in leaves for module in modules for weight in module.parameters())

    def without_gradient(self) -> UserError:
        return UserError(
            f"The auxiliary loss `{self.name}` has no gradient, so it would teach nothing. Compute it from `outputs`, "
            "with no detach(), item() or torch.tensor() on the way: nothing in `rollout` has a gradient. "
            "Where it does not apply, return `0 * outputs.logprobs.sum()`."
        )

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = next((frame for frame in reversed(frames) if not frame.filename.startswith(_TORCH)), frames[-1])
            raise UserError(
                f"The auxiliary loss `{self.name}` raised {type(error).__name__}: {error} ({place.filename}, line "
                f"{place.lineno}). A loss is called as loss(rollout, outputs)."
            ) from error


def configured_losses(args: PPOConfig, has_references: bool) -> list[AuxLoss]:
    """The built-in losses that the config gives a weight."""

    def ce(rollout: Rollout, outputs: Any) -> Tensor:
        return cross_entropy(outputs.label_logprobs, args.ce_reduction, rollout.label_tokens)

    def contrastive(rollout: Rollout, outputs: Any) -> Tensor:
        negatives = rollout.differs_from_best & rollout.told_apart
        return contrastive_loss(outputs.embeddings, rollout.best, negatives, args.contrastive_temperature)

    def ranking(rollout: Rollout, outputs: Any) -> Tensor:
        return ranking_loss(outputs.logprobs, rollout.candidates.mask, rollout.rewards)

    losses = [
        AuxLoss("ce", ce, args.ce_weight * has_references),
        AuxLoss("contrastive", contrastive, args.contrastive_weight),
        AuxLoss("ranking", ranking, args.ranking_weight),
    ]
    return [loss for loss in losses if loss.weight]
