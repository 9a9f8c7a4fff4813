"""A user's own losses: their weights, their gradients, and their trial before a run."""

import copy
import random

import numpy as np
import pytest
import torch
from tiny_models import tiny_policy
from tiny_trainers import length_reward, ppo_trainer
from torch.testing import assert_close
from torchrun_policy_trainers import Probe

from visp_trl import AuxLoss, UserError, launch, load_settings
from visp_trl.pipeline.policies import starting_policy
from visp_trl.pipeline.recipe import try_losses
from visp_trl.trainers.aux_losses import load_losses
from visp_trl.trainers.checkpoints import drop_optimizer_state, seal


def trainer_with(function, folder, posts, **config):
    policy = tiny_policy(fusion="none", lively=True, max_new_tokens=3)
    options = {"per_device_train_batch_size": 2, "num_passes": 1} | config
    return ppo_trainer(folder, posts[:4], length_reward, policy, {"aux_losses": [AuxLoss("mine", function)]}, **options)


@pytest.mark.parametrize("scaled", [False, True], ids=["fp32", "fp16's scaler"])
def test_a_modules_weights_take_the_optimizers_step(tmp_path, posts, scaled):
    class Pull(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = torch.nn.Parameter(torch.tensor(1.0)), torch.nn.Parameter(torch.tensor(1.0))

        def pull(self, rollout, outputs):
            return self.used**2 / 4

    module = Pull()
    options = {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.2, "gradient_accumulation_steps": 2}
    trainer = trainer_with(module.pull, tmp_path, posts, max_grad_norm=0, **options)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None
    trainer.train()
    assert (module.used.item(), module.unused.item()) == pytest.approx(((1 - 0.1 * 0.7) * (1 - 0.05 * 0.7), 1))


@pytest.mark.slow
@pytest.mark.parametrize("lazy", [False, True])
def test_a_modules_weights_resume(tmp_path, posts, lazy):
    def trained(folder, seed, resume=None):
        torch.manual_seed(seed)
        probe = Probe(lazy)
        trainer = trainer_with(probe, folder, posts, save_strategy="steps", save_steps=1, max_steps=3)
        trainer.train(resume)
        return probe.state_dict(), trainer.model.state_dict()

    checkpoint = tmp_path / "checkpoint-1"
    whole = trained(tmp_path, 1)
    assert_close(trained(tmp_path / "resumed", 2, str(checkpoint)), whole, atol=0, rtol=0)
    drop_optimizer_state(tmp_path / "resumed")
    assert not list(tmp_path.glob("resumed/*/*optimizer.pt"))
    for path in checkpoint.glob("losses*"):  # as format 1 left it
        path.unlink()
    seal(checkpoint)
    assert trained(tmp_path / "older", 1, str(checkpoint))[0]["norm.num_batches_tracked"] == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda rollout, outputs: rollout.logprobs.mean(),
        lambda rollout, outputs: 2 * torch.tensor(outputs.logprobs.mean().item(), requires_grad=True),
        lambda rollout, outputs: torch.tensor(0.0),
    ],
)
def test_a_loss_with_no_gradient_is_an_error(tmp_path, posts, function):
    with pytest.raises(UserError, match="`mine` has no gradient"):
        trainer_with(function, tmp_path, posts, max_steps=1).train()


def test_a_loss_may_be_a_plain_zero_where_it_does_not_apply(tmp_path, posts):
    applies = iter([False, True])
    trainer = trainer_with(lambda _, outputs: outputs.loss if next(applies) else torch.tensor(0.0), tmp_path, posts)
    assert trainer.train().global_step == 2


def tried(function, posts, **flags):
    settings = launch.start(load_settings("smoke", use_cpu=True, threads=1, max_new_tokens=3, **flags))
    processor = starting_policy(settings)[1]
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    try_losses([AuxLoss("mine", function)], settings, posts, processor)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rollout, outputs: outputs.logits.mean(), r"raised AttributeError.*test_aux_losses.py, line"),
        (lambda rollout, outputs: outputs.logprobs.sum(-1), "must return a scalar"),
        (lambda rollout, outputs: outputs.logprobs.detach().mean(), "has no gradient"),
        (lambda rollout, outputs: (outputs.logprobs * 0).sqrt().mean(), "not finite"),
        (lambda rollout, outputs: outputs.logprobs.exp().add_(1).mean(), "inplace operation"),
    ],
)
def test_the_trial_refuses_a_faulty_loss(posts, function, message):
    with pytest.raises(UserError, match=message):
        tried(function, posts)


@pytest.mark.parametrize("flags", [{"ppo_estimator": "gae"}, {"algorithm": "grpo", "use_peft": True}], ids=str)
def test_the_trial_changes_neither_the_loss_nor_the_random_state(posts, flags):
    probe = Probe()
    before = copy.deepcopy(probe.state_dict())
    tried(probe, posts, **flags)
    drawn = random.random(), np.random.rand(), torch.rand(1)
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
    assert drawn == (random.random(), np.random.rand(), torch.rand(1))
    assert_close(probe.state_dict(), before, atol=0, rtol=0)
    assert all(weight.grad is None for weight in probe.parameters())


def test_the_trial_has_references_and_a_score_for_any_rewards_name(posts):
    shapes = []

    def loss(rollout, outputs):
        shapes.append(rollout.reward_parts["dip"].shape)
        return outputs.label_logprobs.mean()

    tried(loss, [row | {"text": None} for row in posts[:8]] + posts[8:9])
    assert shapes == [(4, 3)]


def test_a_loss_files_first_weights_follow_the_seed(tmp_path):
    (tmp_path / "head.py").write_text("import torch\nloss = torch.nn.Linear(2, 2)\n")
    first, again, other = (load_losses([str(tmp_path / "head.py")], "ppo", seed)[0].module for seed in (1, 1, 2))
    assert torch.equal(first.weight, again.weight) and not torch.equal(first.weight, other.weight)
