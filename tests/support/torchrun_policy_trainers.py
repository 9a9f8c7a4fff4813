"""Started by torchrun, and in one process to compare: short jobs of the SFT and RL trainers."""

import gc
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from smoke_runs import SMOKE
from tiny_models import tiny_policy, tiny_vlm
from tiny_trainers import length_reward, logged, ppo_trainer
from transformers import TrainerCallback

from visp_trl import AuxLoss
from visp_trl.cli import main
from visp_trl.errors import Interrupted, UserError

FIGURES = ("loss", "loss/ce", "loss/value", "grad_norm", "reward", "kl", "distinct_2", "clip_fraction")


class SilenceSecondProcess(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        model.text_model.final_logits_bias[0, 2] = 100 * args.process_index


class Probe(torch.nn.Module):
    """A loss with weights of its own, and with running statistics that it does not read."""

    def __init__(self, lazy=False):
        super().__init__()
        self.head = torch.nn.LazyLinear(1) if lazy else torch.nn.Linear(32, 1)
        self.norm = torch.nn.BatchNorm1d(32, affine=False)

    def forward(self, rollout, outputs):
        self.norm(outputs.embeddings.flatten(0, 1))
        return (self.head(outputs.embeddings)[..., 0] - rollout.rewards).square().mean()


def train_probe(folder, rows, batch_size, rank):
    """Each process makes other first weights."""
    torch.manual_seed(rank)
    probe = Probe()
    extra, options = {"aux_losses": [AuxLoss("probe", probe)]}, {"optim": "sgd", "learning_rate": 0.1}
    ppo_trainer(folder, rows, length_reward, None, extra, per_device_train_batch_size=batch_size, **options).train()
    return {name: values.flatten().tolist() for name, values in probe.state_dict().items()}


def stop_early(folder, rows, rank):
    """Its validations get worse in the first process, and better in the second. Its loss has lazy layers."""

    def drifting(completions, trainer_state, **_):
        return [score + 9 * trainer_state.global_step * (2 * rank - 1) for score in length_reward(completions)]

    extra = {"eval_dataset": rows[:1], "aux_losses": [AuxLoss("probe", probe := Probe(lazy=True))]}
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 4}
    options |= {"metric_for_best_model": "reward", "load_best_model_at_end": True, "early_stopping_patience": 1}
    trainer = ppo_trainer(folder, rows, drifting, None, extra, per_device_train_batch_size=1, num_passes=1, **options)
    heads = []
    probe.register_forward_hook(lambda *_: heads.append(probe.head.weight.tolist()))
    return trainer.train().global_step, trainer.state.best_global_step, heads


def tied_shares(folder, rows, scores, k):
    """Or the reason that the stage stopped. `scores` are this process's."""
    options = {"k": k, "per_device_train_batch_size": 1, "num_passes": 1, "tie_patience": 1}
    trainer = ppo_trainer(folder, rows, lambda **_: scores, **options)
    try:
        trainer.train()
    except UserError as error:
        return str(error)
    return logged(trainer, "tied_prompts")


def fail(rank):
    if rank:
        raise ConnectionError("the judge is down")


def hang(rank):
    """Only the second process is stuck, and gets the signal. The first waits for it."""
    if rank:
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()


def stopping_reward(fault, rank):
    calls = []

    def reward(completions, **_):
        calls.append(completions)
        if len(calls) >= 4:  # the second micro-batch of the second rollout
            fault(rank)
        return length_reward(completions)

    return reward


def train(folder, rows, batch_size, reward=length_reward, resume=None, **config):
    options = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "estimator": "gae",
        "max_steps": 4,
        "gradient_accumulation_steps": 2,
    }
    trainer = ppo_trainer(folder, rows, reward, per_device_train_batch_size=batch_size, **options, **config)
    trainer.train(resume)
    trainer.save_model()
    return trainer


def train_vlm(folder, rows, batch_size):
    extra = {"peft_config": LoraConfig(r=2)}
    options = {"algorithm": "grpo", "optim": "sgd", "learning_rate": 0.1, "activation_checkpointing": True}
    policy = tiny_vlm("qwen-vl", frozen=False)
    trainer = ppo_trainer(folder, rows, length_reward, policy, extra, per_device_train_batch_size=batch_size, **options)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    gc.freeze()
    folder = Path(sys.argv[1])
    rows = json.loads((folder / "rows.json").read_text())
    trainer = train(folder / "two", rows, 2)
    rank, results = trainer.args.process_index, {name: logged(trainer, name) for name in FIGURES}

    train_vlm(folder / "vlm", rows, 2)
    policy = tiny_policy(lively=True)
    silent = ppo_trainer(folder / "silent", rows, length_reward, policy, min_new_tokens=0, ddp_broadcast_buffers=False)
    silent.add_callback(SilenceSecondProcess())
    silent.train()
    results["empty"] = {text for texts in silent._rollouts[0].texts for text in texts} == {""}
    results["finite"] = all(weight.isfinite().all() for weight in silent.model.parameters())
    results["probe"] = train_probe(folder / "probe", rows, 2, rank)
    results["early"] = stop_early(folder / "early", rows, rank)
    cases = {"one tied": [0, rank], "both tied": [rank, rank], "k = 1": [rank]}
    results["ties"] = {name: tied_shares(folder / "ties", rows, scores, len(scores)) for name, scores in cases.items()}
    for fault in (fail, hang):
        with pytest.raises((UserError, Interrupted)) as stop:
            train(folder / fault.__name__, rows, 2, stopping_reward(fault, rank))
        results[fault.__name__] = str(stop.value)
    train(folder / "fail", rows, 2, resume=True)
    (folder / f"rank-{rank}.json").write_text(json.dumps(results | {"world_size": torch.distributed.get_world_size()}))

    main([*SMOKE, "--output_dir", str(folder / "run"), "--sft_save_steps", "2"])
    # The rest of a run that one process began.
    halved = [
        part
        for stage, size in (("dip", 4), ("sft", 2), ("ppo", 2))
        for part in (f"--{stage}_per_device_train_batch_size", str(size))
    ]
    main([*SMOKE, "--output_dir", str(folder / "moved"), *halved])
