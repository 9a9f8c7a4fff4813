"""Count the times that the host would wait for a GPU in one step of `vlm_step.py`. It needs no GPU.

The device is pretended and the model is tiny: the count depends on the completions' lengths, not on the model's size.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import vlm_workload as job
from harness import Clock, training_options
from vlm_step import PROMPTS, K

from visp_trl import PPOConfig, PPOTrainer

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
from pretended_gpu import GPU, PretendedGPU, on_gpu, pretend, tensors_in

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "bincount", "unique", "equal"}


class WaitCounter(PretendedGPU):
    """Counts the waits: reading a value or a size from the device, and copying to it from unpinned memory."""

    def __init__(self, totals: dict[str, float]) -> None:
        super().__init__()
        self.totals = totals

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = super().__torch_function__(function, types, arguments, options)
        name, inputs, outputs = getattr(function, "__name__", ""), tensors_in(arguments), tensors_in(result)
        from_device = bool(inputs) and on_gpu(inputs[0])
        is_indexing = from_device and name in ("__getitem__", "__setitem__", "index_put")
        if name in ("to", "cpu") and from_device != on_gpu(outputs[0]):
            self.totals["reads" if from_device else "copies_to_the_device"] += 1
        elif from_device and (
            name in _READS or (is_indexing and any(index.dtype == torch.bool for index in tensors_in(arguments[1])))
        ):
            self.totals["reads"] += 1
        elif (is_indexing and isinstance(arguments[1], list)) or (
            name in ("new_tensor", "tensor", "as_tensor") and not tensors_in(arguments[-1]) and on_gpu(outputs[0])
        ):
            self.totals["copies_to_the_device"] += 1
        return result


if __name__ == "__main__":
    pretend()
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(GPU)
    flags = argparse.Namespace(model="tiny:smolvlm", random_weights=False, precision="no", device=GPU, steps=1)
    clock, rows = Clock(torch.device("cpu")), job.posts(PROMPTS, 1)
    with TemporaryDirectory() as folder, WaitCounter(clock.totals):
        policy, processor = job.load_ours(flags)
        job.end_ours_on_time(policy, processor)
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": PROMPTS, "dataloader_num_workers": 0}
        PPOTrainer(
            policy,
            PPOConfig(**training_options(flags, folder) | sizes, algorithm="grpo", k=K),
            reward=lambda completions, **_: list(map(len, completions)),
            processing_class=processor,
            peft_config=job.lora(),
            train_dataset=rows,
            callbacks=[clock],
        ).train()
    counts = {name: round(count) for name, count in clock.means().items() if name != "seconds"}
    print(json.dumps(counts | {"longest_comment": max(job.comment_lengths(PROMPTS * K))}))
