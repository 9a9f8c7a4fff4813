"""What ends a trainer early: a reward, a signal, damage, or steps that teach nothing."""

import multiprocessing
import os
import random
import shutil
import signal
import threading

import pytest
import torch
import transformers
from files import same_weights
from tiny_models import tiny_policy
from tiny_trainers import length_reward, logged, ppo_trainer, sft_trainer

from visp_trl import SFTConfig, UserError
from visp_trl.errors import Interrupted
from visp_trl.trainers.checkpoints import checkpoints_in, drop_optimizer_state, last_checkpoint, last_intact

# Seven rows make two rollouts an epoch, and each lasts two steps.
OPTIONS = {"max_steps": 8, "num_passes": 2, "reference_momentum": 0.5, "save_strategy": "steps", "save_steps": 8}


def noisy_reward(fault=None, call=0):
    calls = []

    def reward(completions, **_):
        calls.append(completions)
        if fault and len(calls) >= call:
            fault()
        return [score + random.random() + torch.rand(()).item() for score in length_reward(completions)]

    return reward


def fail():
    raise ConnectionError("the judge is down")


def hang():
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(60)
    pytest.fail("the signal did not cut the reward short")


def assert_same_end(first, second):
    for name in ("model", "reference"):
        assert same_weights(*(folder / f"checkpoint-8/{name}.safetensors" for folder in (first, second)))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, posts):
    torch.set_num_threads(1)
    folder = tmp_path_factory.mktemp("unbroken")
    ppo_trainer(folder, posts[:7], noisy_reward(), **OPTIONS | {"save_steps": 2}).train()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "call", "error", "message"),
    [(fail, 3, UserError, "(?s)judge is down.*Step 4 is saved"), (hang, 2, Interrupted, "saving step 2")],
    ids=["raises between epochs", "hangs inside one"],
)
def test_a_run_that_stops_in_a_reward_saves_and_resumes_exactly(unbroken, tmp_path, posts, fault, call, error, message):
    with pytest.raises(error, match=message):
        ppo_trainer(tmp_path, posts[:7], noisy_reward(fault, call), **OPTIONS).train()
    assert last_checkpoint(tmp_path).name == f"checkpoint-{2 * (call - 1)}"
    ppo_trainer(tmp_path, posts[:7], noisy_reward(), **OPTIONS).train(True)
    assert_same_end(tmp_path, unbroken)


def test_a_validation_that_a_reward_cut_short_still_chooses_the_best(tmp_path, posts):
    def trainer(fails):
        def reward(completions, split, **_):
            if split[0] == "train":
                return length_reward(completions)
            if fails:
                fail()
            return [-made.state.global_step] * len(completions)

        options = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps"}
        options |= {"metric_for_best_model": "reward", "load_best_model_at_end": True}
        held_out = {"eval_dataset": [row | {"split": "validation"} for row in posts[8:10]]}
        made = ppo_trainer(tmp_path, posts[:7], reward, extra=held_out, **OPTIONS | options)
        return made

    with pytest.raises(UserError, match="Step 2 is saved"):
        trainer(fails=True).train()
    resumed = trainer(fails=False)
    resumed.train(True)
    resumed.save_model()
    assert logged(resumed, "eval_reward") == [-2, -4]
    assert same_weights(tmp_path / "model.safetensors", tmp_path / "checkpoint-2/model.safetensors")


def test_a_signal_to_a_rewards_own_worker_does_not_stop_training(tmp_path, posts):
    def reward(completions, **_):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        worker = context.Process(target=lambda: (ready.set(), threading.Event().wait(60)))
        worker.start()
        ready.wait()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -signal.SIGTERM
        return length_reward(completions)

    assert ppo_trainer(tmp_path, posts, reward).train().global_step == 2


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "reference.safetensors", "optimizer.pt", "trainer_state.json"])
@pytest.mark.parametrize(
    ("harm", "has_checksums"), [(truncate, True), (truncate, False), (flip_a_bit, True), (os.remove, True)]
)
def test_a_damaged_checkpoint_is_named_and_passed_over(unbroken, tmp_path, caplog, name, harm, has_checksums):
    for step in (4, 6):
        shutil.copytree(unbroken / f"checkpoint-{step}", tmp_path / f"checkpoint-{step}")
    if not has_checksums:
        (tmp_path / "checkpoint-6/sealed").write_text("")
    assert last_intact(tmp_path).name == "checkpoint-6"
    harm(tmp_path / "checkpoint-6" / name)
    assert last_intact(tmp_path).name == "checkpoint-4"
    assert f"checkpoint-6/{name} is" in caplog.text


def test_a_run_goes_on_from_before_the_damage(unbroken, tmp_path, posts):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    truncate(folder / "checkpoint-8/optimizer.pt")
    trainer = ppo_trainer(folder, posts[:7], noisy_reward(), **OPTIONS, save_total_limit=2)
    with pytest.raises(UserError, match=r"checkpoint-8/optimizer\.pt is damaged"):
        trainer.train(str(folder / "checkpoint-8"))
    trainer.train(True)
    assert trainer.resumed_from.name == "checkpoint-6"
    assert [path.name for path in checkpoints_in(folder)] == ["checkpoint-6", "checkpoint-8"]
    assert_same_end(folder, unbroken)

    drop_optimizer_state(folder)
    with pytest.raises(UserError, match=r"checkpoint-6/optimizer\.pt is missing"):
        ppo_trainer(folder, posts[:7], noisy_reward(), **OPTIONS).train(str(folder / "checkpoint-6"))


def scaled_trainer(folder, posts, overflows, **config):
    """With fp16's gradient scaler, and infinite gradients at the steps that `overflows` picks."""
    trainer = sft_trainer(folder, posts[:2], tiny_policy(), per_device_train_batch_size=1, **config)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
    weight = next(weight for weight in trainer.model.text_model.parameters() if weight.requires_grad)
    weight.register_hook(lambda gradient: gradient + (torch.inf if overflows(trainer.state.global_step) else 0))
    return trainer


@pytest.mark.slow
def test_a_stage_whose_steps_all_overflow_does_not_finish(tmp_path, posts):
    options = {"max_steps": 3, "max_grad_norm": 0, "save_strategy": "steps", "save_steps": 1}
    for resumed in (None, str(tmp_path / "checkpoint-2"), True):
        with pytest.raises(UserError, match="overflowed in all 3 steps"):
            scaled_trainer(tmp_path, posts, lambda step: True, **options).train(resumed)
    assert scaled_trainer(tmp_path, posts, lambda step: step < 2, **options).train().global_step == 3


def test_a_long_stage_that_keeps_overflowing_stops_early(tmp_path, posts):
    trainer = scaled_trainer(tmp_path, posts, lambda step: step > 0, max_steps=1000, max_grad_norm=0)
    with pytest.raises(UserError, match="30 steps in a row"):
        trainer.train()


def test_a_last_step_that_breaks_the_weights_does_not_finish(tmp_path, posts):
    trainer = scaled_trainer(tmp_path, posts, lambda step: True, max_steps=1)
    trainer.accelerator.scaler = None
    with pytest.raises(UserError, match="not finite"):
        trainer.train()


def test_several_gpus_and_no_launcher_use_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert transformers.TrainingArguments(tmp_path).n_gpu == 4
    config = SFTConfig(tmp_path, per_device_train_batch_size=3)
    assert (config.n_gpu, config.train_batch_size) == (1, 3)


@pytest.mark.parametrize("name", ["_save_checkpoint", "_load_from_checkpoint", "_load_best_model"])
def test_a_private_method_that_is_gone_is_named_at_once(tmp_path, posts, monkeypatch, name):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(UserError, match=f"Trainer.{name}"):
        sft_trainer(tmp_path, posts[:2], tiny_policy())
