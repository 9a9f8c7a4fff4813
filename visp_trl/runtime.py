"""Choose the device, the precision and the number of threads, and derive seeds."""

import ctypes
import logging
import os
import platform
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from visp_trl.errors import UserError
from visp_trl.gpu_support import gpu_problem

logger = logging.getLogger(__name__)

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LARGEST_KEPT_BYTES = 32 << 20


def default_device() -> torch.device:
    """Return the accelerator, or else the CPU. A GPU that PyTorch cannot use gets a warning."""
    if problem := gpu_problem():
        logger.warning("%s\nUsing the CPU.", problem)
        return torch.device("cpu")
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_device(use_cpu: bool) -> torch.device:
    """Choose a command's device. With a CUDA build of PyTorch, a GPU that cannot be used stops the command."""
    if use_cpu:
        return torch.device("cpu")
    if torch.version.cuda and (problem := gpu_problem()):
        raise UserError(f"{problem}\nOr pass --use_cpu.")
    return default_device()


def resolve_precision(precision: str, device: torch.device) -> str:
    """Turn `auto` into bf16 where the hardware has it, and into fp32 elsewhere, as emulated bf16 is slower."""
    if precision == "fp16" and device.type == "cpu":
        raise UserError("fp16 needs a GPU. Use --mixed_precision auto, bf16 or no.")
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "no"


def machine_arguments(device: torch.device, precision: str) -> dict[str, Any]:
    """Return the keywords of `TrainingArguments` that choose this device and precision."""
    return {"bf16": precision == "bf16", "fp16": precision == "fp16", "use_cpu": device.type == "cpu"}


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return the context in which a model runs at this precision: "no", "bf16" or "fp16"."""
    enabled = precision != "no"
    return torch.autocast(device.type, DTYPES[precision] if enabled else None, enabled=enabled)


def compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product of `tensor` runs, under any autocast that is on."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def set_threads(count: int | None) -> int:
    """Use `count` threads, or those of `OMP_NUM_THREADS`, or this process's share of the cores."""
    if not (count := count or _threads_asked()):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    torch.set_num_threads(count)
    return count


def _threads_asked() -> int | None:
    """Read `OMP_NUM_THREADS`, but for the 1 that `accelerate launch` and `torchrun` set by themselves."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    count = int(first) if first.isdecimal() else None
    is_launched = "ACCELERATE_DYNAMO_USE_FULLGRAPH" in os.environ or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1
    return None if is_launched and count == 1 else count


@contextmanager
def separate_randomness(seed: int) -> Iterator[None]:
    """Seed Python, NumPy and PyTorch's CPU inside the block, and restore their states afterwards."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


def derive_seed(*parts: int) -> int:
    """Derive a seed from a position, such as (seed, step), so that a draw does not depend on what ran before."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])


def tune_allocator() -> None:
    """Have glibc keep freed tensors of up to 32 MB, in place of handing them back and faulting their pages in again.

    Keeping larger ones too fragments the heap by gigabytes.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, LARGEST_KEPT_BYTES)
        mallopt(trim_threshold, -1)  # never: a step's activations can pass any threshold that an int holds


def peak_memory_gb() -> float | None:
    """Return the most memory that this process has held, where Linux tells it."""
    if sys.platform != "linux":
        return None
    import resource

    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)
