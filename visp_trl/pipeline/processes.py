"""This process's place in a launch."""

import logging
import os
from datetime import timedelta
from typing import Any

from accelerate import PartialState

from visp_trl.runtime import choose_device, resolve_precision, set_threads, tune_allocator
from visp_trl.settings.schema import Settings
from visp_trl.trainers.sharding import refuse_sharding_launcher

logger = logging.getLogger(__name__)

# The others wait while the first process downloads, extracts, exports or reports. NCCL would give up in ten minutes.
# A process that dies does not leave them waiting: the launcher ends them.
_LONGEST_WAIT = timedelta(days=7)


def start(settings: Settings) -> Settings:
    """Join the other processes, and resolve the settings that depend on the machine."""
    refuse_sharding_launcher()
    use_cpu = settings.use_cpu or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    state = PartialState(cpu=choose_device(use_cpu).type == "cpu", timeout=_LONGEST_WAIT)
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    asked = launched if settings.mixed_precision == "auto" and launched != "no" else settings.mixed_precision
    precision = resolve_precision(asked, state.device)
    if "ACCELERATE_MIXED_PRECISION" in os.environ:  # TrainingArguments would follow the launcher's
        os.environ["ACCELERATE_MIXED_PRECISION"] = precision
    tune_allocator()
    logger.info(
        "Running on %s: %d process(es), %d thread(s) each, mixed precision %s.",
        *(state.device.type, state.num_processes, set_threads(settings.threads), precision),
    )
    return settings.model_copy(update={"mixed_precision": precision})


def state() -> Any:
    return PartialState()
