"""What a launcher or the environment asks for is done, or refused."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from files import ROOT, same_weights
from smoke_runs import SMOKE
from tiny_models import tiny_policy
from tiny_trainers import sft_trainer

from visp_trl import DIPTrainingConfig, PPOConfig, SFTConfig, UserError
from visp_trl.runtime import set_threads

ACCELERATE = {"ACCELERATE_DYNAMO_USE_FULLGRAPH": "False"}


@pytest.mark.parametrize(
    ("asked", "launcher", "flag", "expected"),
    [
        ("1", {}, None, 1),
        ("3,2", {}, None, 3),
        ("", {}, None, 8),
        ("1", {}, 2, 2),
        ("1", ACCELERATE, None, 8),
        ("3", ACCELERATE, None, 3),
        ("1", {"LOCAL_WORLD_SIZE": "2"}, None, 4),
        ("1", {"LOCAL_WORLD_SIZE": "1"}, None, 1),
    ],
)
def test_threads_follow_the_flag_and_then_the_users_variable(monkeypatch, asked, launcher, flag, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, value in (launcher | {"OMP_NUM_THREADS": asked}).items():
        monkeypatch.setenv(name, value)
    assert set_threads(flag) == torch.get_num_threads() == expected


@pytest.mark.parametrize("name", ["FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG"])
def test_a_launcher_that_shards_weights_is_refused_before_any_work(refused, monkeypatch, tmp_path, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{name}", "true")
    assert "multi_gpu.yaml" in refused(*SMOKE, "--output_dir", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for config in (SFTConfig, PPOConfig, DIPTrainingConfig):
        with pytest.raises(UserError, match=name):
            config(tmp_path)


def test_a_config_or_a_model_that_is_sharded_is_refused(tmp_path, posts):
    for option in ({"fsdp": True}, {"deepspeed": {"zero_optimization": {"stage": 3}}}):
        with pytest.raises(UserError, match=f"sets `{next(iter(option))}`"):
            PPOConfig(tmp_path, **option)
    policy = tiny_policy()
    next(policy[0].parameters()).ds_id = 0
    with pytest.raises(UserError, match="is sharded"):
        sft_trainer(tmp_path, posts[:2], policy)


@pytest.mark.slow
def test_accelerate_launch_gets_every_core(tmp_path):
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file", "accelerate_configs/cpu.yaml"]
    flags = ["--config", "smoke", "--reward", "no_hashtags", "--ppo_max_steps", "0", "--output_dir", tmp_path]
    done = subprocess.run(
        [*launch, "recipes/sft_then_ppo.py", *flags], cwd=ROOT, capture_output=True, text=True, check=True
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    assert f"{cores} thread(s)" in done.stderr
    assert same_weights(tmp_path / "sft/model.safetensors", tmp_path / "model/model.safetensors")
