"""The auxiliary losses that `--aux_loss` names, and their trial before a run."""

import copy
import gc
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from visp_trl import launch
from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.pipeline.policies import peft_config, starting_policy
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.runtime import autocast, separate_randomness
from visp_trl.scoring.plugins import load_function
from visp_trl.scoring.specs import parse_spec
from visp_trl.settings.schema import RLSettings, Settings
from visp_trl.trainers.aux_losses import AuxLoss
from visp_trl.trainers.rl import PPOTrainer
from visp_trl.trainers.rl_config import PPOConfig
from visp_trl.trainers.rollout import Rollout

_BUILT_IN = ("ce", "contrastive", "ranking", "value")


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


def try_losses(losses: Sequence[AuxLoss], settings: Settings, rows: Sequence[Row], processor: PolicyProcessor) -> None:
    """Refuse a loss that fails on one micro-batch of the training `rows`. Every process must call it."""
    if not losses or settings.ppo.skipped:
        return
    device, size = launch.state().device, settings.ppo.per_device_train_batch_size
    referenced_first = sorted(rows, key=lambda row: not row.get("text"))[:size]
    batch = [row | {part: row.get(part) or "" for part in processor.extractors} for row in referenced_first]
    batch = (batch * size)[:size]
    accelerators = [] if device.type == "cpu" else [device]
    with (
        separate_randomness(settings.seed),
        torch.random.fork_rng(accelerators, device_type=device.type),
        TemporaryDirectory() as folder,
    ):
        config = PPOConfig(
            folder,
            algorithm=settings.algorithm,
            seed=settings.seed,
            bf16=settings.mixed_precision == "bf16",
            fp16=settings.mixed_precision == "fp16",
            use_cpu=device.type == "cpu",
            report_to=[],
            **settings.ppo.model_dump(include=set(RLSettings.model_fields)),
        )
        options = {"processing_class": processor, "peft_config": peft_config(settings), "train_dataset": batch}
        LossTrial(starting_policy(settings)[0], config, aux_losses=losses, **options).run(batch)
    gc.collect()  # a trainer is full of cycles, and holds a policy


def stand_in(completions: Sequence[str], **_: Any) -> list[float]:
    """Score completions in place of the run's rewards, which may not be trained yet, or may cost money."""
    return [(place + 1) / len(completions) for place in range(len(completions))]


class _TrialRollout(Rollout):
    @property
    def reward_parts(self) -> dict[str, Tensor]:
        """The stand-in answers to any reward's name."""
        return defaultdict(lambda: self.rewards, super().reward_parts)


class LossTrial(PPOTrainer):
    """An RL trainer that takes no step, and only tries copies of the losses. Its policy is thrown away afterwards."""

    caches_images = False  # a picture's states depend, in their last bits, on its batch

    def __init__(self, *args: Any, aux_losses: Sequence[AuxLoss], **options: Any) -> None:
        self.tried = [loss if loss.module is None else copy.deepcopy(loss) for loss in aux_losses]
        super().__init__(*args, reward=stand_in, aux_losses=self.tried, **options)

    def run(self, rows: Sequence[Row]) -> None:
        (rollout,) = self.collect_rollouts([self.data_collator(rows)])
        rollout = _TrialRollout(**vars(rollout))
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
