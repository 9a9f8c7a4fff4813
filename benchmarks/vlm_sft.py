"""Time SFT steps of 8 posts on SmolVLM-256M with LoRA, on pictures seen before: ours, and TRL's `SFTTrainer`."""

import argparse
from tempfile import TemporaryDirectory
from typing import Any

import vlm_workload as job
from harness import Clock, alternate, parse_arguments, report, training_options
from PIL import Image

BATCH = 8


def tuned_side(arguments: argparse.Namespace) -> dict[str, Any]:
    from visp_trl import SFTConfig, SFTTrainer

    (policy, processor), clock = job.load_ours(arguments), Clock(arguments.device)
    job.count_tower(policy, clock)
    rows = job.posts(BATCH, 1)
    with TemporaryDirectory() as folder:
        config = SFTConfig(**training_options(arguments, folder) | {"per_device_train_batch_size": BATCH})
        SFTTrainer(
            policy, config, processing_class=processor, peft_config=job.lora(), train_dataset=rows, callbacks=[clock]
        ).train()
    return {"tower_calls": 0} | clock.means()


def trl_side(arguments: argparse.Namespace) -> dict[str, Any]:
    import trl
    from datasets import Dataset

    (model, processor), clock = job.load_stock(arguments), Clock(arguments.device)
    job.count_tower(model, clock)
    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["text"]}],
            "images": [Image.open(row["image"])],
        }
        for row in job.posts(BATCH, 1)
    ]
    with TemporaryDirectory() as folder:
        options = training_options(arguments, folder) | {"per_device_train_batch_size": BATCH}
        trl.SFTTrainer(
            model,
            trl.SFTConfig(**options, gradient_checkpointing=False),
            train_dataset=Dataset.from_list(rows),
            processing_class=processor,
            peft_config=job.lora(),
            callbacks=[clock],
        ).train()
    return clock.means()


if __name__ == "__main__":
    given = parse_arguments(__doc__, {"tuned": tuned_side, "trl": trl_side}, steps=2, add_flags=job.add_flags)
    results = alternate(["tuned", "trl"], given.rounds)
    report(given, results, {"vs_trl": results["trl"]["seconds"] / results["tuned"]["seconds"]})
