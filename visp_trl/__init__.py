"""Train vision-language models with SFT and then RL, on top of TRL.

- The ViSP paper's recipe teaches a model to comment sarcastically on images: `train(load_settings("demo"))`.
- TRL's trainers are faster when imported from here: `GRPOTrainer`, `RLOOTrainer` and `DPOTrainer`.
- SFT then RL works for any task, with your own model, data and rewards: `train`, or `run_recipe` to change its steps.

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

# Each module, and the public names that it defines.
_NAMES = {
    "cli": ["run_recipe"],
    "engine.sharing": ["share_prompts"],
    "engine.trl_trainers": ["DPOTrainer", "GRPOTrainer", "RLOOTrainer"],
    "errors": ["UserError"],
    "evaluation.metric": ["SarcasmMetrics"],
    "generation.generator": ["SarcasmGenerator"],
    "pipeline.export": ["export_model"],
    "pipeline.results": ["report_model"],
    "pipeline.run": ["open_run"],
    "pipeline.stages": ["train_ppo", "train_reward", "train_sft"],
    "pipeline.train": ["train"],
    "policies.interface": ["PolicyOutput"],
    "policies.visp.model": ["VispConfig", "VispModel"],
    "policies.visp.processor": ["VispProcessor"],
    "preparation.loading": ["load_posts"],
    "sarcasm.dip.model": ["DIPConfig", "DIPModel"],
    "sarcasm.dip.processor": ["DIPProcessor"],
    "sarcasm.dip.trainer": ["DIPTrainer", "DIPTrainingConfig"],
    "scoring.loading": ["load_rewards"],
    "settings.loading": ["load_settings"],
    "settings.schema": ["Settings"],
    "trainers.aux_losses": ["AuxLoss"],
    "trainers.rl": ["PPOTrainer"],
    "trainers.rl_config": ["PPOConfig"],
    "trainers.rollout": ["Rollout"],
    "trainers.sft": ["SFTConfig", "SFTTrainer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
