"""Load a vision-language model as its own stock class."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from safetensors import safe_open
from transformers import AutoModelForImageTextToText, BitsAndBytesConfig

from visp_trl.errors import UserError
from visp_trl.models.pretrained import load_config, load_weights
from visp_trl.policies.vlm.architectures import architecture_of
from visp_trl.runtime import DTYPES


def load_stock(name: str, precision: str, load_in_4bit: bool, device: torch.device | None) -> Any:
    config = load_config(name)
    architecture = architecture_of(config, name)
    if precision == "bf16" and not load_in_4bit and getattr(config, "holds_merged_adapter", False):
        return _in_bf16(load_weights(AutoModelForImageTextToText, name))
    options: dict[str, Any] = {"dtype": DTYPES[precision]}
    if load_in_4bit:
        if not find_spec("bitsandbytes"):
            raise UserError(
                '--load_in_4bit needs bitsandbytes. In the visp-trl checkout: pip install ".[quantization]".'
            )
        # Weights are quantised as they reach their device, which by default is this process's.
        options["device_map"] = {"": device or PartialState().device}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=DTYPES[precision],
            llm_int8_skip_modules=["lm_head", *(f"model.{part}" for part in architecture.tower)],
        )
    return load_weights(AutoModelForImageTextToText, name, **options)


def _in_bf16(model: Any) -> Any:
    """Round up or down by lot, with a fixed seed. To the nearest, most weights would go back to the base model's."""
    lots = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randint(1 << 16, weight.shape, dtype=torch.int32, generator=lots)
        weight.data = ((weight.data.view(torch.int32) + noise) & -(1 << 16)).view(torch.float32).bfloat16()
    return model


def saved_value_head(folder: Path) -> dict[str, torch.Tensor]:
    """It is saved among the stock class's weights, which has no place for it."""
    found: dict[str, torch.Tensor] = {}
    for shard in folder.glob("model*.safetensors"):
        with safe_open(shard, "pt") as file:
            names = [name for name in file.keys() if name.startswith("value_head.")]  # noqa: SIM118
            found |= {name.removeprefix("value_head."): file.get_tensor(name) for name in names}
    return found
