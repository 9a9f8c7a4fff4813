"""The RL trainer under PPO: it learns, and its losses equal those of stock parts."""

import copy
import math
from statistics import fmean

import pytest
import stock
import torch
from files import read_lines
from peft import LoraConfig
from pytest import approx
from tiny_models import tiny_policy
from tiny_trainers import length_reward, logged, one_rollout, ppo_trainer
from torch.testing import assert_close

from visp_trl import AuxLoss, PPOConfig, UserError
from visp_trl.trainers.reference import MovingAverageReference

ALONE = {"ce_weight": 0, "contrastive_weight": 0}


def letter_reward(completions, **_):
    """The share of words that start with a letter from s on: about a quarter by chance."""
    return [fmean(word >= "s" for word in text.split() or [""]) for text in completions]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"estimator": "leave_one_out"}, {"estimator": "gae"}, {"best_only": True}], ids=str
)
def test_ppo_raises_a_known_reward(tmp_path, posts, options):
    policy = tiny_policy(fusion="none", max_new_tokens=4)
    settings = {"max_steps": 60, "k": 8, "per_device_train_batch_size": 8, "learning_rate": 1e-2, "kl_coef": 0.01}
    trainer = ppo_trainer(tmp_path, posts, letter_reward, policy, **ALONE, **settings, **options)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert fmean(rewards[:4]) < 0.35
    assert fmean(rewards[-6:]) > 0.7


@pytest.mark.slow
def test_the_ranking_loss_alone_raises_a_known_reward(tmp_path, posts):
    policy = tiny_policy(fusion="none", max_new_tokens=4)
    settings = {"max_steps": 60, "k": 8, "per_device_train_batch_size": 8, "learning_rate": 1e-2, "weight": 0}
    trainer = ppo_trainer(tmp_path, posts, letter_reward, policy, ranking_weight=1, **ALONE, **settings)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert fmean(rewards[:4]) < 0.35 and fmean(rewards[-6:]) > 0.7


@pytest.mark.slow
def test_a_higher_kl_price_keeps_the_policy_nearer_the_reference(tmp_path, posts):
    def final_kl(price):
        policy = tiny_policy(fusion="none", max_new_tokens=4)
        settings = {"max_steps": 40, "k": 8, "learning_rate": 1e-2, "reference_momentum": 1}
        trainer = ppo_trainer(tmp_path, posts, letter_reward, policy, kl_coef=price, **ALONE, **settings)
        trainer.train()
        return fmean(logged(trainer, "kl")[-8:])

    assert final_kl(1.0) < final_kl(0.0) / 2


def test_losses_and_gradients_equal_those_of_stock_parts(tmp_path, posts):
    trainer = ppo_trainer(tmp_path, posts, length_reward, k=4)
    model, reference = trainer.policy, copy.deepcopy(trainer.policy)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    rollout = one_rollout(trainer, posts[:4])
    assert rollout.kl.abs().sum() > 1
    loss = trainer.compute_loss(model, {"rollout": rollout})

    ids, mask, rules, _ = rollout.candidates
    old = stock.teacher_force(reference, stock.encode(reference, rollout.prompt), ids, rules).logprobs.detach()
    texts = [text for group in rollout.texts for text in group]
    terms = stock.losses(
        model, rollout.prompt, rollout.labels, (ids, mask), texts, rollout.rewards, old, rules, trainer.args
    )
    expected = terms["ppo"] + terms["ce"] + 0.5 * terms["contrastive"]
    for name, value in terms.items():
        assert trainer._tracked[f"loss/{name}"][0].item() == approx(value.item(), abs=1e-4)
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["bart", "t5"])
@pytest.mark.parametrize("lora", [None, LoraConfig(lora_dropout=0.5, init_lora_weights=False)], ids=["full", "lora"])
def test_with_dropout_and_no_learning_the_ratio_is_1_and_the_kl_0(tmp_path, posts, text, lora):
    policy = tiny_policy(text, lively=True)
    assert policy[0].text_model.config.to_dict()["dropout" if text == "bart" else "dropout_rate"] > 0
    trainer = ppo_trainer(tmp_path, posts, length_reward, policy, {"peft_config": lora}, learning_rate=0)
    trainer.train()
    assert logged(trainer, "ratio") == approx([1, 1], abs=1e-4)
    assert logged(trainer, "kl") == approx([0, 0], abs=1e-3)
    assert logged(trainer, "logprob_gap") == approx([0], abs=1e-4)


def test_a_second_pass_reuses_the_rollout_and_clips(tmp_path, posts):
    calls = []

    def counted(completions, **_):
        calls.append(completions)
        return length_reward(completions)

    trainer = ppo_trainer(tmp_path, posts, counted, max_steps=4, learning_rate=0.02)
    trainer.train()
    assert len(calls) == 2
    assert [share > 0 for share in logged(trainer, "clip_fraction")] == [False, True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["gae", "leave_one_out"])
@pytest.mark.parametrize("case", ["k = 1", "equal rewards", "identical", "empty"])
def test_degenerate_rollouts_stay_finite(tmp_path, posts, estimator, case):
    def by_place(completions, **_):
        return list(range(len(completions)))

    policy = tiny_policy(lively=True)
    options = {"k = 1": {"k": 1}, "identical": {"top_k": 1}, "empty": {"min_new_tokens": 0}}.get(case, {})
    if case == "empty":
        policy[0].text_model.final_logits_bias[0, 2] = 100
    reward = (lambda completions, **_: [1.0] * len(completions)) if case == "equal rewards" else by_place
    trainer = ppo_trainer(tmp_path, posts, reward, policy, estimator=estimator, **options)
    trainer.train()
    assert all(map(math.isfinite, logged(trainer, "loss") + logged(trainer, "grad_norm")))
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    if case in ("k = 1", "identical", "empty"):
        assert logged(trainer, "loss/contrastive") == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"estimator": "gae"}, {"best_only": True, "ce_reduction": "sum"}], ids=str)
def test_accumulating_gradients_equals_one_large_batch(tmp_path, posts, options):
    def weights(batch_size, accumulation):
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        trainer = ppo_trainer(tmp_path, posts, length_reward, optim="sgd", learning_rate=0.1, **sizes, **options)
        trainer.train()
        return trainer.model.state_dict(), logged(trainer, "loss"), logged(trainer, "grad_norm")

    assert_close(weights(2, 3), weights(6, 1), atol=1e-4, rtol=1e-4)


def test_checkpointing_a_t5_runs_its_layers_again_and_changes_nothing(tmp_path, posts):
    def trained(recompute):
        policy, calls = tiny_policy("t5", lively=True), []
        policy[0].text_model.decoder.block[0].layer[0].register_forward_hook(lambda *_: calls.append(1))
        trainer = ppo_trainer(tmp_path, posts, length_reward, policy, optim="sgd", activation_checkpointing=recompute)
        trainer.train()
        return len(calls), (trainer.model.state_dict(), logged(trainer, "grad_norm"))

    (fewer, plain), (more, recomputed) = trained(False), trained(True)
    assert more == fewer + 2
    assert_close(recomputed, plain, atol=1e-5, rtol=1e-5)


def test_mixed_precision_reaches_the_sampler(tmp_path, posts):
    trainer = ppo_trainer(tmp_path, posts, length_reward, bf16=True, estimator="gae")
    seen = set()
    trainer.policy.text_model.get_decoder().layers[0].fc1.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    trainer.train()
    assert seen == {torch.bfloat16}
    assert logged(trainer, "logprob_gap")[0] < 0.05


def test_the_reference_of_bf16_weights_still_moves():
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    model.weight.data.fill_(1)
    reference = MovingAverageReference(model, 0.999)
    model.weight.data.fill_(2)
    reference.update()
    assert reference.weights["weight"].item() == approx(1.001)


@pytest.mark.parametrize(("momentum", "expected"), [(0.9, 1 + 0.1 + 0.09), (1, 1), (0, 2)])
def test_the_reference_is_a_moving_average(momentum, expected):
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    reference = MovingAverageReference(model, momentum)
    model.weight.data.fill_(2)
    reference.update()
    reference.update()
    assert reference(input=torch.ones(1)).item() == approx(expected)
    assert model.weight.item() == 2


def test_the_ramp_and_a_users_loss_make_up_the_total(tmp_path, posts):
    size = AuxLoss("size", lambda rollout, outputs: outputs.embeddings.square().mean(), weight=3.0)
    trainer = ppo_trainer(
        tmp_path, posts, length_reward, extra={"aux_losses": [size]}, max_steps=5, ramp=1, learning_rate=0.01
    )
    trainer.train()
    assert logged(trainer, "ppo_weight") == [0, 0.25, 0.5, 0.75, 1]
    for line in trainer.state.log_history[:5]:
        parts = line["ppo_weight"] * line["loss/ppo"] + line["loss/ce"] + 0.5 * line["loss/contrastive"]
        assert line["loss"] == approx(parts + 3 * line["loss/size"], abs=1e-4)
    assert logged(trainer, "loss/size")[-1] < 0.95 * logged(trainer, "loss/size")[0]


def test_a_prompt_is_encoded_once_for_all_its_candidates(tmp_path, posts):
    trainer = ppo_trainer(tmp_path, posts, length_reward, max_steps=1, k=5)
    rows = []
    trainer.policy.image_encoder.register_forward_hook(lambda _, __, states: rows.append(len(states)))
    trainer.train()
    assert rows == [4, 4, 4]  # the sampler, the reference, the update


def test_collapse_is_logged_and_warned_of(tmp_path, posts, caplog):
    ppo_trainer(tmp_path / "varied", posts, length_reward).train()
    assert "collapsing" not in caplog.text
    policy = tiny_policy(lively=True)
    policy[0].text_model.final_logits_bias[0, 300] = 100
    trainer = ppo_trainer(tmp_path, posts, length_reward, policy)
    trainer.train()
    assert "--ppo_kl_coef" in caplog.text
    assert logged(trainer, "distinct_2")[0] < 0.02
    assert (
        len({candidate["text"] for line in read_lines(tmp_path / "samples.jsonl") for candidate in line["candidates"]})
        == 1
    )


def test_a_nan_loss_stops_the_run(tmp_path, posts):
    broken = AuxLoss("broken", lambda rollout, outputs: outputs.loss * math.nan)
    with pytest.raises(UserError, match="The loss is nan at step 1"):
        ppo_trainer(tmp_path, posts, length_reward, extra={"aux_losses": [broken]}).train()


def test_a_wrong_config_is_refused():
    with pytest.raises(UserError, match="estimator is 'vtrace'"):
        PPOConfig(estimator="vtrace")
    with pytest.raises(UserError, match="pickle"):
        PPOConfig(push_to_hub=True)
