"""Estimate the disk space that training needs, and refuse a job that has no room."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from visp_trl.errors import UserError
from visp_trl.settings.schema import Stage

_FP32 = 4


class Size(NamedTuple):
    """A model's size in bytes."""

    stored: int
    """Of all its weights."""
    trained: int
    """Of those that train, in fp32."""
    exported: int = 0
    """Of all its weights in fp32, as `model/` has them."""
    bundled_models: int = 0
    """Of the given rankers and the toxicity filter, which `model/` holds too."""


def size_of(model: Any) -> Size:
    """Measure a model's weights."""
    weights = list(model.parameters())
    stored = sum(weight.numel() * weight.element_size() for weight in weights)
    # A 4-bit weight keeps its true shape beside its packed bytes.
    whole = sum(math.prod((getattr(weight, "quant_state", None) or weight).shape) for weight in weights)
    return Size(stored, _FP32 * sum(weight.numel() for weight in weights if weight.requires_grad), _FP32 * whole)


class Need(NamedTuple):
    """The bytes that a stage needs on disk."""

    peak: int
    left: int
    """What stays on the disk once the stage has finished."""


def rows_per_step(stage: Stage, processes: int) -> int:
    """Count the rows in one optimizer step."""
    return stage.per_device_train_batch_size * stage.gradient_accumulation_steps * processes


def steps_in(stage: Stage, rows: int, processes: int) -> int:
    """Count the optimizer steps of a stage that trains on this many rows."""
    epoch = math.ceil(rows / rows_per_step(stage, processes)) * getattr(stage, "num_passes", 1)
    return math.ceil(stage.max_steps if stage.max_steps > 0 else stage.num_train_epochs * epoch)


def stage_need(size: Size, saves: int, kept: int, has_reference: bool, keeps_optimizer: bool) -> Need:
    """Estimate a stage's need. `kept` checkpoints stay while the next is written, each with AdamW's two moments."""
    weights = size.stored + size.trained * has_reference
    checkpoint = weights + 2 * size.trained
    at_the_end = size.stored + min(saves, kept) * checkpoint
    peak = max(min(saves, kept + 1) * checkpoint, at_the_end)
    return Need(peak, at_the_end if keeps_optimizer else size.stored + weights)


def check_space(folder: Path, needs: Mapping[str, Need]) -> None:
    """Refuse a run that the disk has no room for. `needs` are those of the folders still to be written, in order."""
    needed = left = 0
    for need in needs.values():
        needed, left = max(needed, left + need.peak), left + need.left
    needed -= sum(path.stat().st_size for name in needs for path in (folder / name).rglob("*") if path.is_file())
    free = shutil.disk_usage(next(path for path in (folder, *folder.absolute().parents) if path.exists())).free
    if needed > free:
        raise UserError(
            f"The run needs about {needed / 1e9:.3g} GB in {folder}, and {free / 1e9:.3g} GB is free. Free some "
            "space, choose another --output_dir, or keep fewer checkpoints, as with --ppo_save_total_limit 1."
        )
