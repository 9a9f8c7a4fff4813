"""LoRA on the policy's text model, through PEFT."""

import copy
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import nn

from visp_trl.errors import UserError
from visp_trl.models.policy import ADAPTER_BASE, VispConfig, VispModel
from visp_trl.models.pretrained import loading
from visp_trl.storage import FORMAT_VERSION, check_format, read_json, write_json

_WEIGHTS = "adapter_model.safetensors"


def base_policy(model: Any) -> VispModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def add_lora(policy: VispModel, config: Any) -> Any:
    """Adapters go in the text model. The new layers, and an image encoder that is not frozen, train in full."""
    config = copy.deepcopy(config)
    config.task_type = None
    config.target_modules = lora_targets(policy.text_model, config.target_modules)
    parts = {name: getattr(policy, name) for name in ("image_projection", "value_head", "control_vectors")}
    if not policy.config.freeze_image_encoder:
        parts["image_encoder"] = policy.image_encoder
    config.modules_to_save = [name for name, part in parts.items() if part is not None] or None
    policy.name_or_path = ""  # PEFT would copy a local path into the adapter's config
    return get_peft_model(policy, config)


def lora_targets(text_model: nn.Module, wanted: Any) -> str:
    """A pattern for the named linear layers inside the text model; by default all but the vocabulary projection."""
    if isinstance(wanted, str) and wanted.startswith("text_model"):
        return wanted
    linear = {name.rpartition(".")[2] for name, module in text_model.named_modules() if isinstance(module, nn.Linear)}
    linear.discard("lm_head")
    names = {wanted} if isinstance(wanted, str) else set(wanted or ())
    if names in (set(), {"all-linear"}):
        names = linear
    if unknown := names - linear:
        raise UserError(
            f"--lora_target_modules names {min(unknown)}, but the text model has {', '.join(sorted(linear))}."
        )
    return rf"text_model\..*\.({'|'.join(sorted(names))})"


def save_policy(model: Any, folder: Path) -> None:
    """All the weights, or a PEFT adapter and the names of the models that it adapts."""
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder)
        return
    policy = base_policy(model)
    policy.config.save_pretrained(folder)
    model.peft_config["default"].save_pretrained(folder)
    save_file(get_peft_model_state_dict(model, save_embedding_layers=False), folder / _WEIGHTS, {"format": "pt"})
    write_json(folder / ADAPTER_BASE, {"format_version": FORMAT_VERSION, "base": policy.origin})


def load_adapted(folder: Path, value_head: bool = False) -> Any:
    """A saved adapter on its base, ready to train on. `value_head` adds one if the adapter has none."""
    saved = read_json(folder / ADAPTER_BASE)
    check_format(saved["format_version"], folder)
    with loading(folder):
        config, lora = VispConfig.from_pretrained(folder), LoraConfig.from_pretrained(folder)
    if "policy" in saved["base"]:
        policy = VispModel.from_pretrained(saved["base"]["policy"])
    else:
        policy = VispModel.from_parts(
            **saved["base"],
            fusion=config.fusion,
            freeze_image_encoder=config.freeze_image_encoder,
            control_vectors=config.control_vectors,
        )
    policy.remove_value_head()
    if config.value_head or value_head:
        policy.add_value_head()
    model = add_lora(policy, lora)
    load_adapter_weights(model, folder, may_lack=() if config.value_head else ("value_head",))
    return model


def load_adapter_weights(model: Any, folder: Path, may_lack: tuple[str, ...] = ()) -> None:
    own = get_peft_model_state_dict(model, save_embedding_layers=False)
    with loading(folder):
        saved = load_file(folder / _WEIGHTS)
    if wrong := [name for name in own.keys() ^ saved.keys() if not any(part in name for part in may_lack)]:
        raise UserError(f"{folder} does not fit this model: {len(wrong)} weights differ, such as {min(wrong)}.")
    set_peft_model_state_dict(model, own | saved)
