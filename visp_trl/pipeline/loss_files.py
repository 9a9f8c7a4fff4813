"""The auxiliary losses that `--aux_loss` names, and their trial before a run."""

import gc
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from visp_trl.data.rows import Row
from visp_trl.errors import UserError
from visp_trl.pipeline import processes
from visp_trl.pipeline.policies import peft_config, starting_policy
from visp_trl.policies.processor import PolicyProcessor
from visp_trl.runtime import separate_randomness
from visp_trl.scoring.loading import parse_spec
from visp_trl.scoring.plugins import load_function
from visp_trl.settings.schema import PPOAlgorithm, Settings
from visp_trl.trainers.aux_losses import AuxLoss
from visp_trl.trainers.loss_trial import LossTrial
from visp_trl.trainers.ppo_config import PPOConfig

_BUILT_IN = ("ce", "contrastive", "ranking", "value")


def load_losses(specs: Sequence[str], algorithm: str, seed: int = 0) -> list[AuxLoss]:
    """Each is `FILE[=WEIGHT]`, and is named for its file. One that is a module draws its first weights from `seed`."""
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
    device, size = processes.state().device, settings.ppo.per_device_train_batch_size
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
            **settings.ppo.model_dump(include=set(PPOAlgorithm.model_fields)),
        )
        options = {"processing_class": processor, "peft_config": peft_config(settings), "train_dataset": batch}
        LossTrial(starting_policy(settings)[0], config, aux_losses=losses, **options).run(batch)
    gc.collect()  # a trainer is full of cycles, and holds a policy
