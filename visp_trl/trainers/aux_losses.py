"""Auxiliary losses, which are added to the RL algorithm's: the built-in ones, and those of users."""

import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainerCallback

from visp_trl.errors import UserError, did_you_mean
from visp_trl.losses.contrastive import contrastive_loss
from visp_trl.losses.cross_entropy import cross_entropy
from visp_trl.losses.ranking import ranking_loss
from visp_trl.policies.interface import PolicyOutput
from visp_trl.runtime import separate_randomness
from visp_trl.scoring.plugins import load_function
from visp_trl.scoring.specs import parse_spec
from visp_trl.trainers.base import BaseTrainer
from visp_trl.trainers.checkpoints import LOSS_OPTIMIZER
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

_FILE = "losses.safetensors"
_TORCH = torch.__path__[0]
_BUILT_IN = ("ce", "contrastive", "ranking", "value")
NEEDS = ("logits", "reference_logits", "states", "image_vector")


@dataclass(frozen=True)
class AuxLoss:
    """A further loss of the RL stage.

    Args:
        name: It is logged as `loss/NAME`.
        function: Called as `function(rollout, outputs)`, with a `Rollout` and a `PolicyOutput`. It calls no model, and
            returns a scalar: a mean over the micro-batch's prompts. It may return `(scalar, figures)`, a dict of
            numbers that are logged as `NAME/FIGURE`. If it is a module, or a module's method, its weights train too.
        weight: What its value is multiplied by.
        needs: What it reads that is not computed otherwise: any of `logits`, `states` and `image_vector` of
            `outputs`, and `reference_logits` of `rollout`. By default the attribute `needs` of the function or module.
        learning_rate: The peak rate of the module's weights, on the policy's schedule. By default the policy's.
    """

    name: str
    function: Callable[[Rollout, PolicyOutput], Tensor | tuple[Tensor, Mapping[str, Any]]]
    weight: float = 1.0
    needs: Collection[str] = ()
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        needs = self.needs or getattr(self.function, "needs", None) or getattr(self.module, "needs", ())
        object.__setattr__(self, "needs", (needs,) if isinstance(needs, str) else tuple(needs))
        if unknown := [name for name in self.needs if name not in NEEDS]:
            raise UserError(
                f"The auxiliary loss `{self.name}` needs `{unknown[0]}`, and a loss can ask for {', '.join(NEEDS)}. "
                f"It gets the rest unasked.{did_you_mean(str(unknown[0]), NEEDS)}"
            )
        if self.learning_rate is not None and (self.module is None or not self.learning_rate >= 0):
            raise UserError(f"The `learning_rate` of the loss `{self.name}` is for a module, and must be 0 or more.")

    def __call__(self, rollout: Rollout, outputs: PolicyOutput) -> tuple[Tensor, dict[str, Any]]:
        """Return the loss's value, and its figures under the names that they are logged by."""
        with self.blamed():
            result = self.function(rollout, outputs)
        value, figures = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(value, Tensor) or value.ndim:
            raise UserError(f"The auxiliary loss `{self.name}` must return a scalar tensor.")
        if not (isinstance(figures, Mapping) and all(map(_is_number, figures.values()))):
            raise UserError(f"The figures of the auxiliary loss `{self.name}` must be a dict of single numbers.")
        return value, {f"{self.name}/{name}": figure for name, figure in figures.items()}

    @property
    def module(self) -> nn.Module | None:
        """The module that holds the loss's weights, if it has any."""
        function = getattr(self.function, "func", self.function)  # of a `partial`
        owner = getattr(function, "__self__", function)
        return owner if isinstance(owner, nn.Module) else None

    def has_gradient(self, value: Tensor, outputs: PolicyOutput, policy: nn.Module) -> bool:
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
        """Turn an error inside this block into a `UserError` that names the loss and its line."""
        try:
            yield
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            origin = next((frame for frame in reversed(frames) if not frame.filename.startswith(_TORCH)), frames[-1])
            unasked = ", ".join(name for name in NEEDS if name not in self.needs) if "None" in str(error) else ""
            hint = f" It gets None for what its `needs` do not name: {unasked}." if unasked else ""
            raise UserError(
                f"The auxiliary loss `{self.name}` raised {type(error).__name__}: {error} ({origin.filename}, line "
                f"{origin.lineno}). A loss is called as loss(rollout, outputs).{hint}"
            ) from error


def _is_number(figure: object) -> bool:
    return isinstance(figure, Real) or (isinstance(figure, Tensor) and not figure.ndim)


def configured_losses(args: PPOConfig, has_references: bool) -> list[AuxLoss]:
    """The built-in losses that the config gives a weight."""

    def ce(rollout: Rollout, outputs: PolicyOutput) -> Tensor:
        return cross_entropy(outputs.label_logprobs, args.ce_reduction, rollout.label_tokens)

    def contrastive(rollout: Rollout, outputs: PolicyOutput) -> Tensor:
        negatives = rollout.differs_from_best & rollout.told_apart
        return contrastive_loss(outputs.embeddings, rollout.best, negatives, args.contrastive_temperature)

    def ranking(rollout: Rollout, outputs: PolicyOutput) -> Tensor:
        return ranking_loss(outputs.logprobs, rollout.candidates.mask, rollout.rewards)

    losses = [
        AuxLoss("ce", ce, args.ce_weight * has_references),
        AuxLoss("contrastive", contrastive, args.contrastive_weight),
        AuxLoss("ranking", ranking, args.ranking_weight),
    ]
    return [loss for loss in losses if loss.weight]


def load_losses(specs: Sequence[str], algorithm: str, seed: int = 0) -> list[AuxLoss]:
    """Load the losses of `--aux_loss`, each `FILE[=WEIGHT]` and named for its file. `seed` draws any first weights."""
    losses: list[AuxLoss] = []
    for spec in map(parse_spec, specs):
        path = Path(spec.source).expanduser()
        if not (path.is_file() and path.suffix == ".py"):
            raise UserError(f"--aux_loss {path} is not a file of Python, such as my_loss.py.")
        if path.stem in (algorithm, *_BUILT_IN, *(loss.name for loss in losses)):
            raise UserError(f"Another loss is logged as loss/{path.stem}. Rename {path}.")
        with separate_randomness(seed):
            losses.append(AuxLoss(path.stem, load_function(path, "loss", "rollout, outputs"), spec.weight))
    return losses


class LossWeights(TrainerCallback):
    """Trains the weights of auxiliary losses, with the policy's kind of optimizer and its schedule.

    Their optimizer is a second one, so the policy's files are the same with and without them.
    """

    def __init__(self, losses: Sequence[AuxLoss], trainer: BaseTrainer) -> None:
        self.trainer, args = trainer, trainer.args
        self.by_name = {loss.name: loss.module for loss in losses if loss.module is not None}
        # By index, since a loss's name may hold a dot.
        self.modules = nn.ModuleList(self.by_name.values()).to(args.device)
        of_policy = set(trainer.model.parameters())
        trained = {name: weight for name, weight in self.modules.named_parameters() if weight.requires_grad}
        named = {name: weight for name, weight in trained.items() if weight not in of_policy}
        self.weights = list(named.values())
        rates = {
            weight: loss.learning_rate
            for loss in losses
            if loss.module is not None
            for weight in loss.module.parameters()
        }
        self.rates = [rates[weight] for weight in self.weights]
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
            now = self.trainer.optimizer.param_groups[0]["lr"]
            share = now / args.learning_rate if args.learning_rate else 1.0
            for group, peak in zip(self.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = now if peak is None else peak * share
            scaler = self.trainer.accelerator.scaler or torch.amp.GradScaler(enabled=False)
            scaler.unscale_(self.optimizer)
            if args.max_grad_norm > 0:
                nn.utils.clip_grad_norm_(self.weights, args.max_grad_norm)
            scaler.step(self.optimizer)
            self.optimizer.zero_grad()
        _copy_from_first_process(list(self.modules.buffers()))

    def _average_gradients(self) -> bool:
        """Average over processes, and say if there are any. A weight that none used keeps none, and does not decay."""
        users = self.trainer.total(torch.tensor([weight.grad is not None for weight in self.weights]).int()).tolist()
        for weight, count in zip(self.weights, users, strict=True):
            if count:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = self.trainer.accelerator.reduce(gradient, "mean")
        return any(users)

    def save(self, checkpoint: Path) -> None:
        if state := self.modules.state_dict():
            _save(state, checkpoint / _FILE)
        if self.optimizer:
            torch.save(self.optimizer.state_dict(), checkpoint / LOSS_OPTIMIZER)

    def save_by_name(self, folder: Path) -> None:
        """Save each module's `state_dict` as `losses/NAME.safetensors`, for its author to load."""
        for name, module in self.by_name.items():
            if state := module.state_dict():
                _save(state, folder / "losses" / f"{name}.safetensors")

    def load(self, checkpoint: Path) -> None:
        """Load what is there: format 1 did not train these weights, and a finished stage has no optimizer."""
        if (checkpoint / _FILE).exists():
            try:
                self.modules.load_state_dict(load_file(checkpoint / _FILE))
            except RuntimeError as error:
                raise UserError(f"{checkpoint} holds the weights of other auxiliary losses than these.") from error
        if self.optimizer and (checkpoint / LOSS_OPTIMIZER).exists():
            self.optimizer.load_state_dict(torch.load(checkpoint / LOSS_OPTIMIZER, "cpu", weights_only=True))


def _save(state: Mapping[str, Tensor], path: Path) -> None:
    """Save copies, as safetensors refuses tied weights."""
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: values.contiguous().clone() for name, values in state.items()}, path)


def _copy_from_first_process(tensors: Sequence[Tensor]) -> None:
    """Broadcast the tensors. A lazy layer has none yet, and draws them later from a generator seeded alike."""
    for tensor in tensors:
        if not nn.parameter.is_lazy(tensor):
            tensor.data.copy_(broadcast(tensor.data))
