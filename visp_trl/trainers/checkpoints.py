"""Checkpoints count only once they are sealed, so a kill or a full disk never costs the last good one."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file

from visp_trl.errors import UserError
from visp_trl.models.lora import load_adapter_weights

SEAL = "sealed"


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first, sealed or not."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def last_checkpoint(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints_in(folder)) if (path / SEAL).exists()), None)


def flush(folder: Path) -> None:
    """Put the folder's files on the disk itself, in case the machine goes away."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def seal(checkpoint: Path) -> None:
    flush(checkpoint)
    (checkpoint / SEAL).touch()


def discard(checkpoint: Path) -> None:
    (checkpoint / SEAL).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)


def prune(folder: Path, keep: int | None, best: str | None) -> None:
    """Remove all but the newest `keep` sealed checkpoints and the best one."""
    sealed = [path for path in checkpoints_in(folder) if (path / SEAL).exists()]
    for path in sealed[:-keep] if keep else []:
        if not (best and Path(best).name == path.name):
            discard(path)


def restore_weights(model: Any, checkpoint: Path) -> None:
    """Load every weight or fail. `Trainer` itself would skip a missing one with a warning."""
    if isinstance(model, PeftModel):
        load_adapter_weights(model, checkpoint)
        return
    saved: dict[str, torch.Tensor] = {}
    for shard in checkpoint.glob("model*.safetensors"):
        saved |= load_file(shard)
    own = model.state_dict(keep_vars=True)
    covered = {id(own[name]) for name in saved if name in own}  # a tied weight is saved under one of its names
    if wrong := [name for name in own if id(own[name]) not in covered] + [name for name in saved if name not in own]:
        raise UserError(f"{checkpoint} does not fit this model: {len(wrong)} weights differ, such as {wrong[0]}.")
    model.load_state_dict(saved, strict=False)
