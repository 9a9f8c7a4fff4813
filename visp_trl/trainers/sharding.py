"""Every process must hold the whole model: the reference, the sampler and the checkpoints read its weights directly."""

import os
from typing import Any

from visp_trl.errors import UserError

_LAUNCHED_WITH = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism config",
}
_ARGUMENTS = ("fsdp", "deepspeed", "parallelism_config")


def refuse_sharding_launcher() -> None:
    for variable, name in _LAUNCHED_WITH.items():
        if os.environ.get(variable, "").lower() in ("1", "true", "yes", "on"):
            raise _unsupported(
                f"The launcher asks for {name} ({variable})",
                "Launch with --config_file accelerate_configs/multi_gpu.yaml or single_gpu.yaml",
            )


def refuse_sharding_arguments(args: Any) -> None:
    refuse_sharding_launcher()
    for name in _ARGUMENTS:
        if getattr(args, name):
            raise _unsupported(f"The config sets `{name}`", "Leave it out")


def refuse_sharded_model(model: Any) -> None:
    """FSDP and tensor parallelism make DTensors or flat parameters, and DeepSpeed numbers its own."""
    for name, weight in model.named_parameters():
        if any(hasattr(weight, mark) for mark in ("device_mesh", "_is_flat_param", "_fsdp_flattened", "ds_id")):
            raise _unsupported(f"The model's weight {name} is sharded", "Load the model whole")


def _unsupported(cause: str, fix: str) -> UserError:
    return UserError(
        f"{cause}, but visp-trl needs the whole model in every process. {fix}. "
        "To save memory, use --use_peft, --load_in_4bit or --gradient_checkpointing."
    )
