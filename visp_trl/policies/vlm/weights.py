"""Load a vision-language or text-only model as its own stock class."""

import copy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from safetensors import safe_open
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, BitsAndBytesConfig

from visp_trl.engine.families import DECODERS, IMAGE_LAYOUTS
from visp_trl.errors import UserError
from visp_trl.models.pretrained import adapted_model, load_config, load_weights, local_folder
from visp_trl.policies.lora import adapter_base, is_adapter
from visp_trl.policies.vlm.adapters import merged_into
from visp_trl.runtime import DTYPES

TEXT_ONLY = sorted(kind for kind in DECODERS if "_vl" not in kind)
"""The model types that have no vision encoder."""


def load_stock(name: str, precision: str, load_in_4bit: bool, device: torch.device | None) -> Any:
    """Load a model, or an adapter merged into its base, in `precision` or in 4 bits."""
    config = load_config(name)
    if config.model_type not in (*IMAGE_LAYOUTS, *TEXT_ONLY):
        raise UserError(
            f"`{name}` is a {config.model_type} model, which cannot be the --policy_model. Choose a vision-language "
            f"model ({', '.join(IMAGE_LAYOUTS)}) or a text-only one ({', '.join(TEXT_ONLY)})."
        )
    model_class = stock_class(config)
    if base := adapted_model(name):
        if load_in_4bit:
            raise UserError(f"`{name}` is an adapter, which --load_in_4bit would round away. Drop that flag.")
        model = _with_adapter(base, name)
        return _in_bf16(model) if precision == "bf16" else model.to(DTYPES[precision])
    if (
        precision == "bf16"
        and not load_in_4bit
        and not is_quantised(config)
        and getattr(config, "holds_merged_adapter", False)
    ):
        return _in_bf16(load_weights(model_class, name), local_folder(name))
    options: dict[str, Any] = {"dtype": DTYPES[precision]}
    if is_quantised(config):
        _check_published_quantisation(config.quantization_config, name, load_in_4bit)
    if load_in_4bit or is_quantised(config):
        if not find_spec("bitsandbytes"):
            raise UserError(
                'A quantised model needs bitsandbytes. In the visp-trl checkout: pip install ".[quantization]".'
            )
        # Weights are quantised as they reach their device, which by default is this process's.
        options["device_map"] = {"": device or PartialState().device}
    if load_in_4bit and not is_quantised(config):
        options["quantization_config"] = BitsAndBytesConfig(
            **four_bits(config), bnb_4bit_compute_dtype=DTYPES[precision]
        )
    model = load_weights(model_class, name, **options)
    if not model.lm_head.weight.is_floating_point():
        raise UserError(f"`{name}` has a quantised `lm_head`. Give its unquantised version, with --load_in_4bit.")
    for layer in model.modules():
        # On some CPUs a 4-bit layer would repack itself for bf16 at its first use in writing, and could not train on.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def sees_images(config: Any) -> bool:
    return config.model_type in IMAGE_LAYOUTS


def stock_class(config: Any) -> Any:
    """The class of Transformers' that loads such a model."""
    return AutoModelForImageTextToText if sees_images(config) else AutoModelForCausalLM


def is_quantised(config: Any) -> bool:
    """Whether the model was published in fewer bits, or has been loaded so."""
    return bool(getattr(config, "quantization_config", None))


def encoder_names(model: Any) -> list[str]:
    """The parts of a stock model, below its head, that turn an image into the decoder's inputs."""
    parts = model.named_children() if sees_images(model.config) else ()
    return [name for name, part in parts if part is not model.get_decoder()]


def four_bits(config: Any) -> dict[str, Any]:
    """What `--load_in_4bit` asks of `BitsAndBytesConfig`."""
    with torch.device("meta"):
        outline = AutoModel.from_config(copy.deepcopy(config))
    spared = ["lm_head", *(f"model.{part}" for part in encoder_names(outline))]
    return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": spared}


def _check_published_quantisation(saved: dict[str, Any], name: str, load_in_4bit: bool) -> None:
    if (method := saved.get("quant_method", "bitsandbytes")) != "bitsandbytes":
        raise UserError(
            f"`{name}` is quantised with {method}, which an adapter cannot be merged into. Give its unquantised "
            "version, with --load_in_4bit to save memory."
        )
    if load_in_4bit and not saved.get("load_in_4bit"):
        raise UserError(f"`{name}` was published in 8 bits. Drop --load_in_4bit, or give its unquantised version.")


def _with_adapter(base: str, name: str) -> Any:
    """The base with the adapter merged in, in fp32, from the values that the adapter was trained on."""
    folder = local_folder(name)
    model = load_stock(base, "no", is_adapter(folder) and "quantization" in adapter_base(folder), torch.device("cpu"))
    if is_quantised(model.config):
        model.dequantize()
    return merged_into(model, folder, name)


def _in_bf16(model: Any, folder: Path | None = None) -> Any:
    """Round to bf16 stochastically, with a fixed seed. To the nearest, most weights would go back to the base's.

    A model that is mapped from the files in `folder` is read from them one weight at a time. Through the map, all its
    fp32 weights would stay in memory until the last was rounded.
    """
    lots = torch.Generator().manual_seed(0)
    shards = [safe_open(path, "pt", backend="pread") for path in folder.glob("model*.safetensors")] if folder else []
    shard_of = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118
    for name, weight in model.named_parameters():
        exact = shard_of[name].get_tensor(name).float() if name in shard_of else weight.data
        bits = torch.randint(1 << 16, weight.shape, dtype=torch.int32, generator=lots).add_(exact.view(torch.int32))
        weight.data = bits.bitwise_and_(-(1 << 16)).view(torch.float32).bfloat16()
    return model


def saved_value_head(folder: Path) -> dict[str, torch.Tensor]:
    """Read the value head, which is saved among the weights of a stock class that has no place for it."""
    found: dict[str, torch.Tensor] = {}
    for shard in folder.glob("model*.safetensors"):
        with safe_open(shard, "pt") as file:
            names = [name for name in file.keys() if name.startswith("value_head.")]  # noqa: SIM118
            found |= {name.removeprefix("value_head."): file.get_tensor(name) for name in names}
    return found
