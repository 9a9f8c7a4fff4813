"""Run commands on a pretended CUDA device: `pretended_gpu.py COMMANDS.json RESULTS.json`.

Memory that was sent to `cuda` stays where it is and gets a mark, and tensors on it name `cuda:0` as their device.
That shows misplaced tensors, and takes the libraries down their CUDA branches. It shows nothing of kernels or of the
backward pass.
"""

import json
import os
import socket
import sys
import traceback
from pathlib import Path
from unittest import mock

# isort: split
import torch
from accelerate.state import AcceleratorState
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from visp_trl.cli import main

GPU = torch.device("cuda:0")
_CROSSES_DEVICES = {"copy_", "type_as", "is_set_to", "backward", "grad", "_has_compatible_shallow_copy_type", "__set__"}
_NEEDS_THE_HOST = {"numpy", "__array__"}


def on_gpu(tensor):
    """The mark is on the storage, so that views, `.data` and parameters have it too."""
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_gpu")


def mark(tensor):
    if tensor.layout == torch.strided:
        tensor.untyped_storage().on_gpu = True


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def is_gpu(device):
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


class PretendedGPU(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations, self.faults = 0, set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if name in ("device", "_parse_to"):
            return function(*arguments, **options)
        if name == "__get__":
            return self._attribute(function, arguments[0])
        if name in ("to", "cpu", "pin_memory"):
            return self._moved(name, *arguments, **options)
        options.pop("pin_memory", None)
        inputs, place = tensors_in(arguments, options), options.get("device")
        if is_gpu(place):
            options["device"] = "cpu"
        if uses_gpu := any(map(on_gpu, inputs)):
            self._check(name, arguments, inputs)
        result = function(*arguments, **options)
        if is_gpu(place) or (uses_gpu and place is None):
            self.operations += 1
            given = [tensor.untyped_storage() for tensor in inputs if tensor.layout == torch.strided]
            for tensor in tensors_in(result):
                if not any(tensor.untyped_storage() is storage for storage in given):
                    mark(tensor)
            if is_gpu(place) and isinstance(result, torch.Tensor) and not on_gpu(result):  # as_tensor made no copy
                mark(result := result.clone())
        return result

    def _attribute(self, getter, tensor):
        value = getter(tensor)
        if on_gpu(tensor) and isinstance(value, torch.Tensor):
            mark(value)
        return GPU if on_gpu(tensor) and isinstance(value, torch.device) else value

    def _moved(self, name, tensor, *arguments, copy=False, **options):
        device, dtype = "cpu", None
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options) if arguments or options else (None, None)
            device = GPU if any(map(on_gpu, tensors_in(arguments))) else device
        wanted = on_gpu(tensor) if device is None else is_gpu(device)
        result = tensor.to("cpu" if wanted else device, dtype, copy=copy or wanted != on_gpu(tensor))
        if wanted:
            self.operations += 1
            mark(result)
        return result

    def _check(self, name, arguments, inputs):
        if name in ("__getitem__", "__setitem__"):  # CUDA takes indices and values from the host, but gives none
            wrong = not on_gpu(arguments[0]) and any(map(on_gpu, tensors_in(arguments[1])))
        else:
            wrong = name in _NEEDS_THE_HOST or any(tensor.ndim and not on_gpu(tensor) for tensor in inputs)
        if wrong and name not in _CROSSES_DEVICES:
            ours = [frame for frame in traceback.extract_stack() if f"{os.sep}visp_trl{os.sep}" in frame.filename]
            self.faults.add(f"{name} at {ours[-1].filename}:{ours[-1].lineno}" if ours else name)


def pretend():
    torch.accelerator.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda check_available=False: GPU
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_device_capability = lambda device=None: (8, 0)
    torch.cuda.set_device = torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda _: None


def outcome(command):
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu" if "--use_cpu" in command else str(GPU)
    offline = mock.Mock(side_effect=OSError("the tests have no network"))
    connect = socket.socket.connect

    def locally(connection, address):  # a loader's workers hand tensors over through a Unix socket
        return connect(connection, address) if connection.family == socket.AF_UNIX else offline()

    with (
        mock.patch.object(socket.socket, "connect", locally),
        mock.patch.object(socket, "getaddrinfo", offline),
        PretendedGPU() as gpu,
    ):
        main(command)
    return {"used_gpu": gpu.operations > 0, "faults": sorted(gpu.faults), "connections": offline.call_count}


if __name__ == "__main__":
    pretend()
    commands = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps({name: outcome(command) for name, command in commands.items()}))
