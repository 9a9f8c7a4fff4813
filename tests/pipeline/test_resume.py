"""A run that is killed, stopped or out of space resumes to the same weights."""

import signal

import pytest
from faults import run_with_fault
from filelock import FileLock
from files import read_lines, same_weights
from safetensors.torch import load_file, save_file
from smoke_runs import SMOKE
from tiny_models import tiny_policy
from tiny_trainers import length_reward, logged, ppo_trainer, sft_trainer

from visp_trl import UserError
from visp_trl.trainers.checkpoints import checkpoints_in, last_checkpoint, seal

OFTEN = ["--dip_save_steps", 2, "--sft_save_steps", 2, "--ppo_save_steps", 1]


def assert_same_run(first, second):
    for name in ("reward/model", "sft/model", "ppo/model", "model/model", "ppo/checkpoint-4/reference"):
        assert same_weights(first / f"{name}.safetensors", second / f"{name}.safetensors"), name
    for name in ("samples.jsonl", "predictions.jsonl"):
        assert read_lines(first / name) == read_lines(second / name)
    ours, theirs = (read_lines(folder / "metrics.jsonl") for folder in (first, second))
    assert [(line["stage"], line["step"]) for line in ours] == [(line["stage"], line["step"]) for line in theirs]
    assert ours[-5:] == theirs[-5:]


@pytest.mark.slow
def test_kill_9_in_every_stage_and_during_saves(visp, run, tmp_path):
    folder = tmp_path / "run"
    command = [*SMOKE, *OFTEN, "--output_dir", folder]
    for moment, stage, step, survivor in [
        ("step", "reward", 3, 2),
        ("save", "sft", 4, 2),
        ("step", "sft", 5, 4),
        ("validation", "sft", 6, 6),
        ("step", "ppo", 3, 2),
        ("seal", "ppo", 4, 2),
        ("export", "ppo", 0, 4),
    ]:
        assert run_with_fault(command, tmp_path / "log", signal.SIGKILL, moment, stage, step) == -signal.SIGKILL
        assert last_checkpoint(folder / stage).name == f"checkpoint-{survivor}"
    assert not (folder / "model").exists()
    assert visp(*command).err.count("is finished already") == 3
    assert_same_run(folder, run)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(visp, run, tmp_path):
    command = [*SMOKE, *OFTEN, "--output_dir", tmp_path / "run"]
    assert run_with_fault(command, tmp_path / "log", "full disk", "save", "sft", 4) == 2
    assert "Free some disk space" in (tmp_path / "log").read_text()
    assert [path.name for path in checkpoints_in(tmp_path / "run/sft")] == ["checkpoint-2"]
    assert "Resuming from" in visp(*command).err
    assert_same_run(tmp_path / "run", run)


@pytest.mark.slow
def test_ctrl_c_and_sigterm_save_before_they_stop(visp, run, tmp_path):
    command = [*SMOKE, "--output_dir", tmp_path / "run"]
    assert run_with_fault(command, tmp_path / "log", signal.SIGINT, "step", "sft", 2) == 130
    assert last_checkpoint(tmp_path / "run/sft").name == "checkpoint-3"
    assert run_with_fault(command, tmp_path / "log", signal.SIGTERM, "step", "ppo", 0) == 130
    assert last_checkpoint(tmp_path / "run/ppo").name == "checkpoint-2"  # the rollout's second pass came first
    assert "Run the same command" in (tmp_path / "log").read_text()
    visp(*command)
    assert_same_run(tmp_path / "run", run)


def test_two_runs_cannot_share_a_folder(refused, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "Another run" in refused(*SMOKE, "--output_dir", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4, 6], ids=["inside an epoch", "between epochs", "inside the next"])
def test_resuming_ppo_repeats_weights_reference_ramp_and_order(tmp_path, posts, step):
    def trained(folder, resume):
        ids = []

        def reward(completions, id, **_):
            ids.append(id)
            return length_reward(completions)

        options = {"save_strategy": "steps", "save_steps": 2, "reference_momentum": 0.5, "estimator": "gae", "ramp": 1}
        options |= {"max_steps": 8, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        trainer = ppo_trainer(folder, posts[:7], reward, tiny_policy(encoder="vilt", lively=True), **options)
        trainer.train(resume)
        return ids, logged(trainer, "ppo_weight")

    order, ramp = trained(tmp_path / "whole", None)
    assert trained(tmp_path / "resumed", str(tmp_path / f"whole/checkpoint-{step}")) == (order[step:], ramp)
    for name in ("model", "reference"):
        assert same_weights(
            *(tmp_path / folder / f"checkpoint-8/{name}.safetensors" for folder in ("whole", "resumed"))
        )


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path, posts):
    ppo_trainer(tmp_path, posts, length_reward, save_strategy="steps").train()
    path = tmp_path / "checkpoint-2/model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if "cls_token" not in name}, path)
    seal(path.parent)
    with pytest.raises(UserError, match="cls_token"):
        ppo_trainer(tmp_path, posts, length_reward, max_steps=4).train(True)


STUBBORN = """
import os, signal, time

def reward(completions, trainer_state=None, **kwargs):
    if trainer_state and trainer_state.global_step == 2:
        while True:
            try:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(100)
            except BaseException:
                time.sleep(100)
    return [len(text) / 50 for text in completions]
"""


@pytest.mark.slow
def test_a_reward_that_never_returns_does_not_prevent_the_save_and_may_be_mended(visp, refused, run, tmp_path):
    plugin = tmp_path / "stubborn.py"
    plugin.write_text(STUBBORN)
    command = [*SMOKE, "--sft_model", run / "sft", "--reward", plugin, "--output_dir", tmp_path / "run"]
    assert run_with_fault(command, tmp_path / "log") == 130
    assert "Stopped after saving step 2" in (tmp_path / "log").read_text()
    plugin.write_text(STUBBORN.replace("== 2", "< 0"))
    assert "Resuming from" in visp(*command).err
    plugin.write_text(STUBBORN)
    assert "the code of stubborn.py" in refused(*command)


@pytest.mark.slow
def test_a_resume_saves_logs_and_validates_as_often_as_it_is_now_told_to(tmp_path, posts):
    def trained(interval, resume):
        intervals = {f"{kind}_steps": interval for kind in ("save", "logging", "eval")}
        options = {"save_strategy": "steps", "eval_strategy": "steps", "max_steps": 4, **intervals}
        trainer = sft_trainer(tmp_path, posts[:2], tiny_policy(), {"eval_dataset": posts[2:3]}, **options)
        trainer.train(resume)
        return trainer.state.log_history

    trained(2, None)
    lines = trained(1, str(tmp_path / "checkpoint-2"))
    assert [[line["step"] for line in lines if name in line] for name in ("loss", "eval_loss")] == [[2, 3, 4]] * 2
    assert [path.name for path in checkpoints_in(tmp_path)] == [f"checkpoint-{step}" for step in (2, 3, 4)]
