"""Each of two processes trains with TRL's trainers and with ours, under DDP and under FSDP."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import trl
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from architectures import vision_language_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from trl_jobs import DECODER_ONLY, image_rows, pairs, text_parts, text_rows, train

import visp_trl
from visp_trl.engine.modules import is_sharded
from visp_trl.engine.sharing import shared_decoder


@contextmanager
def fsdp_on_the_cpu():
    """Accelerate starts FSDP only on accelerators. This tells it to, and gives PyTorch a mesh of CPUs."""
    start, mesh = Accelerator.__init__, init_device_mesh("cpu", (2,))
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )

    def start_sharded(self, *args, **options):
        start(self, *args, **options)
        self.state.distributed_type, self.state.fsdp_plugin = DistributedType.FSDP, plugin

    def shard(module, **options):
        return fully_shard(module, **options | {"mesh": mesh})

    with (
        mock.patch.object(Accelerator, "__init__", start_sharded),
        mock.patch("torch.distributed.fsdp.fully_shard", shard),
    ):
        yield
    AcceleratorState._reset_state()


def jobs():
    images = {"lora": {"target_modules": DECODER_ONLY}, "generation_kwargs": {"suppress_tokens": list(range(4, 10))}}
    # One process meets its image again while the other meets a new one.
    seen_again = [image_rows((1, 1, 1))[row] for row in (0, 1, 0, 2)]
    # Only the first process has pairs that start alike.
    unlike = [{"prompt": " a", "chosen": " cat is on it", "rejected": " mat is on it"}]
    return {
        "grpo": ("GRPO", text_parts(), text_rows(), {}),
        "images": (
            "GRPO",
            vision_language_model("idefics3"),
            seen_again,
            images | {"shuffle_dataset": False, "gradient_accumulation_steps": 1},
        ),
        "dpo": ("DPO", text_parts(), pairs(text_rows())[:1] + unlike, {"per_device_train_batch_size": 1}),
    }


def train_with_both(folder):
    state, results = PartialState(cpu=True), {}
    for launch, context in (("ddp", nullcontext), ("fsdp", fsdp_on_the_cpu)):
        with context():
            for job, (name, parts, rows, settings) in jobs().items():
                theirs, ours = (
                    train(library, name, parts, rows, folder / launch / job, **settings) for library in (trl, visp_trl)
                )
                results[launch, job] = {
                    "world_size": ours.trainer.accelerator.num_processes,
                    "is_sharded": is_sharded(ours.trainer.model),
                    "has_failed": shared_decoder(ours.trainer.model).has_failed,
                    "updates": [ours.update, theirs.update],
                    "tokens": [ours.tokens, theirs.tokens],
                }
    torch.save(results, folder / f"{state.process_index}.pt")
