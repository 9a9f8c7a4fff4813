"""Join the processes of an `accelerate launch`, and refuse a launch that would shard the model."""

import logging
import os
from datetime import timedelta

from accelerate import PartialState
from torch import nn

from visp_trl.errors import UserError
from visp_trl.runtime import choose_device, resolve_precision, set_threads, tune_allocator
from visp_trl.settings.schema import Settings

logger = logging.getLogger(__name__)

# The others wait while the first process downloads, extracts, exports or reports. NCCL would give up in ten minutes.
# A process that dies does not leave them waiting: the launcher ends them.
_LONGEST_WAIT = timedelta(days=7)
_SHARDING_VARIABLES = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}
_SHARDING_ARGUMENTS = ("fsdp", "deepspeed", "parallelism_config")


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


def state() -> PartialState:
    """Return this process's device and rank, and the barriers between processes."""
    return PartialState()


def refuse_sharding_launcher() -> None:
    """Refuse a launcher that asks for FSDP, DeepSpeed or another kind of sharding."""
    for variable, name in _SHARDING_VARIABLES.items():
        if os.environ.get(variable, "").lower() in ("1", "true", "yes", "on"):
            raise _unsupported(
                f"The launcher asks for {name} ({variable})",
                "Launch with --config_file accelerate_configs/multi_gpu.yaml or single_gpu.yaml",
            )


def refuse_sharding_arguments(args: object) -> None:
    """Refuse a trainer's config, or a launcher, that asks for sharding."""
    refuse_sharding_launcher()
    for name in _SHARDING_ARGUMENTS:
        if getattr(args, name):
            raise _unsupported(f"The config sets `{name}`", "Leave it out")


def refuse_sharded_model(model: nn.Module) -> None:
    """Refuse a model that is sharded already, as its DTensors, flat parameters or DeepSpeed ids show."""
    for name, weight in model.named_parameters():
        if any(hasattr(weight, mark) for mark in ("device_mesh", "_is_flat_param", "_fsdp_flattened", "ds_id")):
            raise _unsupported(f"The model's weight {name} is sharded", "Load the model whole")


def _unsupported(cause: str, fix: str) -> UserError:
    return UserError(
        f"{cause}, but visp-trl needs the whole model in every process. {fix}. "
        "To save memory, use --use_peft, --load_in_4bit or --gradient_checkpointing."
    )
