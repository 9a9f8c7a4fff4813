"""Seal, check and prune checkpoints. Only a sealed one counts, so a crash never costs the last good one."""

import logging
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from visp_trl.errors import UserError
from visp_trl.jobs.damage import files_of, is_damaged, model_damage
from visp_trl.migrations.formats import sealed_checksums
from visp_trl.policies.lora import load_adapter_weights
from visp_trl.storage import STAMP, DamagedFile, check_format, read_json, write_json

logger = logging.getLogger(__name__)

SEAL = "sealed"
"""Holds each file's checksum."""
VALIDATION_DUE = "validation_due"
"""Marks a checkpoint whose step's validation was cut short."""
STOPPED_IN_REWARD = "stopped_in_reward"
"""Marks a checkpoint after which a reward failed or was abandoned, so that its code may be mended."""
LOSS_OPTIMIZER = "losses_optimizer.pt"


def checkpoints_in(folder: Path) -> list[Path]:
    """A stage's checkpoints, oldest first, sealed or not."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("-")[2])


def last_checkpoint(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints_in(folder)) if (path / SEAL).exists()), None)


def last_intact(folder: Path) -> Path | None:
    """The newest checkpoint that a run can go on from. Those after it are named, and lose their seals."""
    while checkpoint := last_checkpoint(folder):
        if not (problem := damage(checkpoint) or _damage_to_best(checkpoint)):
            break
        (checkpoint / SEAL).unlink()
        logger.warning("%s, so the run goes back to %s.", problem, last_checkpoint(folder) or "the stage's start")
    return checkpoint


def damage(checkpoint: Path) -> str | None:
    """What keeps a run from going on from this checkpoint, or None."""
    if not checkpoint.is_dir():
        return f"{checkpoint} is missing"
    if problem := _changed(checkpoint, _checksums(checkpoint)) or model_damage(checkpoint, TRAINER_STATE_NAME):
        return problem
    state = read_json(checkpoint / TRAINER_STATE_NAME)
    if state["global_step"] < state["max_steps"] and (lost := lost_optimizer(checkpoint)):
        return f"{lost} is missing"
    return None


def lost_optimizer(checkpoint: Path) -> Path | None:
    """The optimizer's or scheduler's file, if it is missing. `Trainer` would silently start them anew."""
    files = (checkpoint / OPTIMIZER_NAME, checkpoint / SCHEDULER_NAME)
    return next((file for file in files if not file.exists()), None)


def _damage_to_best(checkpoint: Path) -> str | None:
    """What is wrong with the best checkpoint's weights, which the stage must end with."""
    name = read_json(checkpoint / TRAINER_STATE_NAME).get("best_model_checkpoint")
    return damage_to_weights(checkpoint.with_name(Path(name).name)) if name else None


def damage_to_weights(checkpoint: Path) -> str | None:
    if not checkpoint.is_dir():
        return f"{checkpoint} is missing"
    weights = {name: value for name, value in _checksums(checkpoint).items() if name.endswith(".safetensors")}
    damaged = next(filter(is_damaged, checkpoint.glob("*.safetensors")), None)
    return f"{damaged} is damaged" if damaged else _changed(checkpoint, weights)


def _checksums(checkpoint: Path) -> dict[str, int]:
    """The seal's checksums. An empty seal has none, and then the files' own structure has to tell."""
    try:
        record = read_json(checkpoint / SEAL)
    except (DamagedFile, FileNotFoundError):
        return {}
    check_format(record.get("format_version", 1), checkpoint)
    return sealed_checksums(record)


def _write_seal(checkpoint: Path, checksums: dict[str, int]) -> None:
    write_json(checkpoint / SEAL, {**STAMP, "checksums": checksums})


def _changed(checkpoint: Path, checksums: dict[str, int]) -> str | None:
    for name, expected in checksums.items():
        if not (checkpoint / name).exists():
            return f"{checkpoint / name} is missing"
        if _checksum(checkpoint / name) != expected:
            return f"{checkpoint / name} is damaged"
    return None


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def flush(folder: Path) -> None:
    """Put the folder's files on the disk itself, in case the machine goes away."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def seal(checkpoint: Path) -> None:
    flush(checkpoint)
    files = [path for path in files_of(checkpoint) if path.name not in (SEAL, VALIDATION_DUE, STOPPED_IN_REWARD)]
    _write_seal(checkpoint, {path.relative_to(checkpoint).as_posix(): _checksum(path) for path in files})


def unseal(folder: Path) -> None:
    """Make the stage start again. Its checkpoints stay, until new ones take their places."""
    for checkpoint in checkpoints_in(folder):
        (checkpoint / SEAL).unlink(missing_ok=True)


def discard(checkpoint: Path) -> None:
    (checkpoint / SEAL).unlink(missing_ok=True)
    shutil.rmtree(checkpoint, ignore_errors=True)


def prune(folder: Path, keep: int | None, best: str | None) -> None:
    """Remove all but the newest `keep` sealed checkpoints and the best one."""
    sealed = [path for path in checkpoints_in(folder) if (path / SEAL).exists()]
    for path in sealed[:-keep] if keep else []:
        if not (best and Path(best).name == path.name):
            discard(path)


def drop_optimizer_state(folder: Path) -> None:
    for checkpoint in checkpoints_in(folder):
        if not (checkpoint / SEAL).exists():
            discard(checkpoint)
            continue
        dropped = (OPTIMIZER_NAME, LOSS_OPTIMIZER)
        _write_seal(checkpoint, {name: value for name, value in _checksums(checkpoint).items() if name not in dropped})
        for name in dropped:
            (checkpoint / name).unlink(missing_ok=True)


def restore_weights(model: Any, checkpoint: Path) -> None:
    """Load every weight or fail. `Trainer` itself would skip a missing one with a warning."""
    if isinstance(model, PeftModel):
        load_adapter_weights(model, checkpoint)
        return
    saved: dict[str, torch.Tensor] = {}
    for shard in checkpoint.glob("model*.safetensors"):
        saved |= load_file(shard)
    current = model.state_dict(keep_vars=True)
    covered = {id(current[name]) for name in saved if name in current}  # a tied weight is saved under one of its names
    missing = [name for name in current if id(current[name]) not in covered]
    if wrong := missing + [name for name in saved if name not in current]:
        raise UserError(f"{checkpoint} does not fit this model: {len(wrong)} weights differ, such as {wrong[0]}.")
    model.load_state_dict(saved, strict=False)
