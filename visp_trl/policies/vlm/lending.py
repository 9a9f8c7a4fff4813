"""Within `sharing_weights`, build a chat model on the weights of one that is loaded already.

Adapters on one base share that base. A reward that is the policy itself, as a linear probe is where no RL stage
follows, takes all the policy's weights.
"""

from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import load_file

from visp_trl.models.pretrained import ADAPTER_RECORD, load_config, loading, local_folder, saved_config
from visp_trl.models.sharing_scope import is_sharing, once_in_scope
from visp_trl.policies.lora import ADAPTER_WEIGHTS, adapter_base, is_adapter
from visp_trl.policies.vlm.weights import is_quantised
from visp_trl.runtime import DTYPES


def offer(policy: Any) -> None:
    """Let the models that are loaded later in the scope borrow this one's weights."""
    _offered().add(policy)


def withdraw(policy: Any) -> None:
    """Undo `offer`, before the policy's weights change."""
    _offered().discard(policy)


def keeps_adapter_apart(folder: Path) -> bool:
    """Whether another adapter may need this one's base, which merging would change."""
    is_reward, has_adapted_ranker = _is_reward(folder), any(folder.glob(f"ranker/*/{ADAPTER_RECORD}"))
    return is_sharing() and (is_reward or has_adapted_ranker or bool(lender_of_base(folder, "no")))


def lender_of_base(folder: Path, precision: str) -> Any:
    """A loaded policy whose adapter lies, unmerged, on the base of the adapter in `folder`. None if there is none."""
    base = adapter_base(folder)
    return next((policy for policy in _lenders(precision) if policy.origin == base and _is_adapted(policy)), None)


def lender_of_all(folder: Path, precision: str) -> Any:
    """A loaded policy that was saved whole, with just the weights of the reward in `folder`. None if there is none."""
    whole = [policy for policy in _lenders(precision) if not _is_adapted(policy)] if _is_reward(folder) else []
    return next((policy for policy in whole if _has_weights(folder, policy.origin["policy_model"])), None)


def on_weights_of(lender: Any, folder: Path, precision: str) -> Any:
    """A stock model with the config in `folder`, whose weights are the lender's own tensors, without its adapter."""
    weights = {
        name.replace(".base_layer.", "."): weight
        for name, weight in lender.stock.state_dict().items()
        if ".lora_" not in name
    }
    options = {"config": load_config(str(folder)), "dtype": DTYPES[precision], "device_map": {"": lender.device}}
    with loading(folder):
        return type(lender.stock).from_pretrained(None, state_dict=weights, **options)


def _offered() -> WeakSet[Any]:
    return once_in_scope("policies", WeakSet)


def _lenders(precision: str) -> list[Any]:
    dtype = DTYPES[precision]
    return [policy for policy in _offered() if policy.lm_head.weight.dtype == dtype and not is_quantised(policy.config)]


def _is_adapted(policy: Any) -> bool:
    return any(isinstance(module, LoraLayer) for module in policy.modules())


def _is_reward(folder: Path) -> bool:
    return bool(saved_config(folder).get("scores_comments"))


def _has_weights(folder: Path, other: str) -> bool:
    """Whether two saved models are one, by the first row of every weight. Training leaves no such row as it was."""
    with loading(folder):
        ours, theirs = _first_rows(folder), _first_rows(local_folder(other))
    return ours.keys() == theirs.keys() and all(
        row.shape == theirs[name].shape and torch.allclose(row, theirs[name], rtol=1e-6, atol=1e-8)
        for name, row in ours.items()
    )


def _first_rows(folder: Path) -> dict[str, torch.Tensor]:
    """The first row of each of a saved model's weights, with its adapter merged. Nothing more is read."""
    if not is_adapter(folder):
        rows: dict[str, torch.Tensor] = {}
        for shard in folder.glob("model*.safetensors"):
            with safe_open(shard, "pt") as file:
                rows |= {name: file.get_slice(name)[:1].to(torch.float32, copy=True) for name in file.keys()}  # noqa: SIM118
        return rows
    rows = _first_rows(local_folder(adapter_base(folder)["policy_model"]))
    config, adapter = LoraConfig.from_pretrained(folder), load_file(folder / ADAPTER_WEIGHTS)
    scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
    for key, weight in adapter.items():
        name = key.removeprefix("base_model.model.").replace(".lora_B.", ".")
        if ".lora_B." in key and name in rows:
            rows[name] += scale * (weight[:1].float() @ adapter[key.replace(".lora_B.", ".lora_A.")].float())
        elif ".lora_A." not in key:  # such as a head, which a policy does not have
            rows[key] = weight[:1].float()
    return rows
