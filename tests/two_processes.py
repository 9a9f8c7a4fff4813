"""What `test_distributed.py` runs under torchrun, and in one process to compare."""

import json
import sys
from pathlib import Path

import torch
from helpers import SMOKE, length_reward, logged, ppo_trainer, tiny_policy
from transformers import TrainerCallback

from visp_trl.cli import main

FIGURES = ("loss", "loss/ce", "loss/value", "grad_norm", "reward", "kl", "distinct_2", "clip_fraction")


class SilenceSecondProcess(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        model.text_model.final_logits_bias[0, 2] = 100 * args.process_index


def train(folder, rows, batch_size, **config):
    options = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "estimator": "gae",
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
    }
    trainer = ppo_trainer(folder, rows, length_reward, per_device_train_batch_size=batch_size, **options, **config)
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    rows = json.loads((folder / "rows.json").read_text())
    trainer = train(folder / "two", rows, 2)
    rank, results = trainer.args.process_index, {name: logged(trainer, name) for name in FIGURES}

    policy = tiny_policy(lively=True)
    silent = ppo_trainer(folder / "silent", rows, length_reward, policy, min_new_tokens=0, ddp_broadcast_buffers=False)
    silent.add_callback(SilenceSecondProcess())
    silent.train()
    results["empty"] = {text for texts in silent._rollouts[0].texts for text in texts} == {""}
    results["finite"] = all(weight.isfinite().all() for weight in silent.model.parameters())
    (folder / f"rank-{rank}.json").write_text(json.dumps(results | {"world_size": torch.distributed.get_world_size()}))

    main([*SMOKE, "--output_dir", str(folder / "run"), "--sft_save_steps", "2"])
    # The rest of a run that one process began.
    halved = [
        part
        for stage, size in (("dip", 4), ("sft", 2), ("ppo", 2))
        for part in (f"--{stage}_per_device_train_batch_size", str(size))
    ]
    main([*SMOKE, "--output_dir", str(folder / "moved"), *halved])
