"""Replace one method of a model, and tell what state its modules are in."""

import os
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

_NOISE_RATES = ("attention_dropout", "dropout", "embedding_dropout", "jitter_noise", "residual_dropout")
_ROW_ARGUMENTS = frozenset({"adapter_names", "alora_offsets"})


class MethodPatch:
    """Stands in for a method of one module. No weight is renamed, and copies and pickles get their own patch.

    A closure would make a copy run the original's weights. `__wrapped__` keeps the signature that `generate` reads.
    """

    def __init__(self, module: Any, method: str) -> None:
        self.module, self.__wrapped__ = module, getattr(module, method)
        setattr(module, method, self)


def has_noise(modules: Iterable[nn.Module]) -> bool:
    """Whether dropout or its like would now give two equal rows different outputs."""
    for module in modules:
        if getattr(module, "_disable_adapters", False):  # PEFT then runs the base layer alone
            continue
        if module.training:
            rates = [module.p] if isinstance(module, nn.Dropout) else [vars(module).get(name) for name in _NOISE_RATES]
            if any(rates):
                return True
        if has_noise(module.children()):
            return True
    return False


def has_adapters_by_row(modules: Iterable[nn.Module]) -> bool:
    """Whether PEFT has told the layers what to do with each row of this call."""
    hooks = (hook for module in modules for part in module.modules() for hook in part._forward_pre_hooks.values())
    return any(_ROW_ARGUMENTS.intersection(getattr(hook, "keywords", ())) for hook in hooks)


def is_sharded(module: nn.Module) -> bool:
    """Whether running a layer gathers its weights from other processes, which must then all run it."""
    return any(
        isinstance(weight, DTensor) or hasattr(weight, "ds_id") or hasattr(weight, "_fsdp_flattened")
        for weight in module.parameters()
    ) or any(getattr(part, "_is_fsdp_managed_module", False) for part in module.modules())


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
