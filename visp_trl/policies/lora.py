"""Add LoRA adapters to a policy through PEFT, and save, load and merge them."""

import copy
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import nn

from visp_trl.engine.sharing import shared_decoder
from visp_trl.errors import UserError
from visp_trl.models.kernels import tune_linear_layers
from visp_trl.models.pretrained import ADAPTER_RECORD, loading
from visp_trl.policies.interface import Policy
from visp_trl.storage import STAMP, check_format, read_json, write_json

ADAPTER_WEIGHTS = "adapter_model.safetensors"


def base_policy(model: Any) -> Policy:
    """The policy inside PEFT's wrapper, or the model itself if it has none."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def add_lora(policy: Policy, config: Any) -> Any:
    """Wrap a policy in new adapters, placed as its `lora_scope` says."""
    config = copy.deepcopy(config)
    config.task_type = config.base_model_name_or_path = config.revision = None
    config.target_modules = lora_targets(policy, config.target_modules, config.layers_to_transform)
    config.layers_to_transform = config.layers_pattern = None  # they are in the pattern
    config.modules_to_save = list(policy.lora_scope().trained) or None
    vars(policy)["name_or_path"] = ""  # `save_policy` names the base, where PEFT would give a path in the cache
    model = get_peft_model(policy, config)
    if shared_decoder(policy):
        tune_linear_layers(policy)
    return model


def top_layers(count: int | None) -> list[int] | None:
    """`layers_to_transform` for so many of the decoder's last layers. No gradient then flows below them."""
    return list(range(-count, 0)) if count else None


def lora_targets(policy: Policy, wanted: Any, indices: Sequence[int] | int | None = None) -> str:
    """A pattern for the named linear layers in the policy's scope, or in the decoder's layers of these `indices`.

    By default it names all but the vocabulary projection.
    """
    scopes = policy.lora_scope().adapted if indices is None else _decoder_layers(policy, indices)
    if isinstance(wanted, str) and "\\" in wanted:  # a saved adapter's own pattern
        return wanted
    head = policy.vocabulary_head()
    layers = [
        name
        for name, module in policy.named_modules()
        if isinstance(module, nn.Linear) and name.startswith(tuple(f"{scope}." for scope in scopes))
    ]
    heads = [name for name in layers if policy.get_submodule(name) is head]
    linear = {name.rpartition(".")[2] for name in layers if name not in heads}
    names = {wanted} if isinstance(wanted, str) else set(wanted or ())
    if names in (set(), {"all-linear"}):
        names = linear
    if unknown := names - linear:
        raise UserError(f"--lora_target_modules names {min(unknown)}, but the model has {', '.join(sorted(linear))}.")
    # A vision encoder's layer may have the name of something else, as a patch convolution called `proj` has.
    others = [name for name, _ in policy.named_modules() if name.rpartition(".")[2] in names and name not in layers]
    spared = "".join(f"(?!{re.escape(name)}$)" for name in [*others, *heads] if name.startswith(tuple(scopes)))
    return rf"{spared}({'|'.join(map(re.escape, scopes))})\.(.*\.)?({'|'.join(sorted(names))})"


def _decoder_layers(policy: Policy, indices: Sequence[int] | int) -> list[str]:
    layers, indices = policy.lora_scope().layers, [indices] if isinstance(indices, int) else indices
    if not layers:
        raise UserError("--lora_top_layers needs a --policy_model, with --freeze_image_encoder if it sees images.")
    if not all(-len(layers) <= index < len(layers) for index in indices):
        raise UserError(f"The decoder has {len(layers)} layers. Lower --lora_top_layers.")
    return [layers[index] for index in indices]


def save_policy(model: Any, folder: Path) -> None:
    """Save all the weights, or a PEFT adapter and the names of the models that it adapts."""
    if not isinstance(model, PeftModel):
        model.save_pretrained(folder)
        return
    policy = base_policy(model)
    lora, record = copy.copy(model.peft_config["default"]), {**STAMP, "base": policy.origin}
    vars(lora).update(stock_base := policy.stock_base())
    lora.save_pretrained(folder)
    if stock_base and not getattr(policy.config, "scores_comments", False):
        # Beside a config.json, Transformers would look for the base's weights in this folder.
        record["config"] = json.loads(policy.config.to_json_string())
        (folder / "config.json").unlink(missing_ok=True)
    else:
        policy.config.save_pretrained(folder)
    save_file(get_peft_model_state_dict(model, save_embedding_layers=False), folder / ADAPTER_WEIGHTS, {"format": "pt"})
    write_json(folder / ADAPTER_RECORD, record)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_RECORD).exists()


def adapter_base(folder: Path) -> dict[str, Any]:
    """The `origin` of the policy that a saved adapter was trained on."""
    with loading(folder):
        saved = read_json(folder / ADAPTER_RECORD)
        check_format(saved["format_version"], folder)
        return saved["base"]


def attach_adapter(policy: Policy, folder: Path, value_head: bool | None = None) -> Any:
    """Load a saved adapter onto its base, ready to train on. `value_head` adds or drops one; None keeps it as saved."""
    with loading(folder):
        lora = LoraConfig.from_pretrained(folder)
    saved = "value_head" in (lora.modules_to_save or ())
    policy.set_value_head(False)
    policy.set_value_head(saved if value_head is None else value_head)
    model = add_lora(policy, lora)
    load_adapter_weights(model, folder, may_lack=() if saved == policy.config.value_head else ("value_head",))
    return model


def merged(model: Any) -> Any:
    """Merge the adapter into its base, and return the plain policy."""
    base_policy(model).config.holds_merged_adapter = True
    return model.merge_and_unload().requires_grad_(True).eval()


def load_adapter_weights(model: Any, folder: Path, may_lack: tuple[str, ...] = ()) -> None:
    """Load all of an adapter's weights, or fail. Those with a name in `may_lack` may be on one side only."""
    current = get_peft_model_state_dict(model, save_embedding_layers=False)
    with loading(folder):
        saved = load_file(folder / ADAPTER_WEIGHTS)
    if wrong := [name for name in current.keys() ^ saved.keys() if not any(part in name for part in may_lack)]:
        raise UserError(f"{folder} does not fit this model: {len(wrong)} weights differ, such as {min(wrong)}.")
    set_peft_model_state_dict(model, {name: saved.get(name, weight) for name, weight in current.items()})
