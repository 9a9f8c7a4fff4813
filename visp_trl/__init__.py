"""Teach a model to write about images, with SFT and then RL, on top of TRL.

The names in `__all__` are the public interface. They load on first use, so importing the package is instant.
"""

import logging
import os
from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# These libraries report usage unless told otherwise before they are imported.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# On a GPU, Transformers would fetch code from the Hub. It reads this at each load, so it may be imported already.
if os.environ.setdefault("USE_HUB_KERNELS", "NO").upper() not in {"1", "ON", "YES", "TRUE"}:
    # bitsandbytes ignores that, and fetches one as PEFT imports it on a CPU with bf16. Send it where there is none.
    _NO_KERNEL = "kernels-community/quantization-bitsandbytes=/dev/null"
    os.environ["LOCAL_KERNELS"] = ":".join(filter(None, [_NO_KERNEL, os.environ.get("LOCAL_KERNELS")]))
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would tell the user to fetch it

# Each public name, and the module that defines it.
_MODULES = {
    "AuxLoss": "trainers.aux_losses",
    "DIPConfig": "sarcasm.dip.model",
    "DIPModel": "sarcasm.dip.model",
    "DIPProcessor": "sarcasm.dip.processor",
    "DIPTrainer": "sarcasm.dip.trainer",
    "DIPTrainingConfig": "sarcasm.dip.trainer",
    "DPOTrainer": "engine.trl_trainers",
    "GRPOTrainer": "engine.trl_trainers",
    "PPOConfig": "trainers.rl_config",
    "PPOTrainer": "trainers.rl",
    "RLOOTrainer": "engine.trl_trainers",
    "SFTConfig": "trainers.sft",
    "SFTTrainer": "trainers.sft",
    "SarcasmGenerator": "generation.generator",
    "SarcasmMetrics": "evaluation.metric",
    "Settings": "settings.schema",
    "UserError": "errors",
    "VispConfig": "policies.visp.model",
    "VispModel": "policies.visp.model",
    "VispProcessor": "policies.visp.processor",
    "export_model": "pipeline.export",
    "load_posts": "preparation.loading",
    "load_rewards": "scoring.loading",
    "load_settings": "settings.loading",
    "open_run": "pipeline.run",
    "report_model": "pipeline.results",
    "run_recipe": "cli",
    "share_prompts": "engine.sharing",
    "train": "pipeline.train",
    "train_ppo": "pipeline.stages",
    "train_reward": "pipeline.stages",
    "train_sft": "pipeline.stages",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
