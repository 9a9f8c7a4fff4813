"""Each loss against values worked out by hand, or by a plain loop."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from visp_trl.losses.advantages import gae, leave_one_out, moments, whiten
from visp_trl.losses.contrastive import contrastive_loss
from visp_trl.losses.cross_entropy import cross_entropy
from visp_trl.losses.ppo import clipped_policy_loss, clipped_value_loss, ppo_weight, token_kl, token_rewards
from visp_trl.losses.ranking import ranking_loss
from visp_trl.sarcasm.dip.losses import polarity_loss, sentiment_contrast_loss

T = torch.tensor


def test_cross_entropy_by_token_and_by_comment():
    logprobs = T([[-1.0, -2.0, -3.0], [-4.0, 0.0, 0.0]])
    assert cross_entropy(logprobs, "mean", 4) == 2.5
    assert cross_entropy(logprobs, "sum", 4) == 5


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (0.5, 2, -1.0, -1.0), (1.5, -2, 3.0, 3.0), (0.5, -2, 1.6, 0)],
)
def test_the_ratio_is_clipped_only_where_it_would_gain(ratio, advantage, loss, gradient):
    logprob = T(math.log(0.1 * ratio), requires_grad=True)
    value = clipped_policy_loss(logprob, T(math.log(0.1)), T(float(advantage)), 0.2)
    value.backward()
    assert (value.item(), logprob.grad.item()) == approx((loss, gradient), abs=1e-5)


def test_value_loss_takes_the_worse_of_clipped_and_plain():
    losses = clipped_value_loss(T([0.9, -0.5, 0.1]), T([0.0, 0.0, 0.0]), T([1.0, 1.0, 1.0]), 0.2)
    assert losses.tolist() == approx([0.32, 1.125, 0.405])


def test_kl_is_paid_at_each_token_and_the_score_at_the_last():
    mask = T([[[True, True, False]]])
    kl = token_kl(T([[[-1.0, -2.0, -9.0]]]), T([[[-1.5, -1.0, -1.0]]]), mask)
    assert kl.flatten().tolist() == [0.5, -1.0, 0.0]
    assert token_rewards(T([[3.0]]), kl, mask, 0.1).flatten().tolist() == approx([-0.05, 3.1, 0.0])


def test_the_ramp():
    assert [ppo_weight(step, 4, 2.0) for step in (0, 1, 4, 9)] == [0, 0.5, 2, 2]
    assert ppo_weight(0, 0) == 1


def test_gae_by_hand():
    # The deltas are 0.9 * 0.2 - 0.5 = -0.32 and 1 - 0.2 = 0.8.
    advantages = gae(T([[[0.0, 1.0, 0.0]]]), T([[[0.5, 0.2, 0.0]]]), T([[[True, True, False]]]), 0.9, 0.5)
    assert advantages.flatten().tolist() == approx([-0.32 + 0.45 * 0.8, 0.8, 0], abs=1e-6)


@given(st.integers(1, 6), st.floats(0, 1), st.floats(0, 1), st.integers(0, 99))
def test_gae_equals_the_backward_recursion(length, gamma, lam, seed):
    mask = torch.arange(6) < length
    rewards, values = torch.randn(2, 6, generator=torch.Generator().manual_seed(seed)) * mask
    expected, running, following = [0.0] * 6, 0.0, 0.0
    for step in reversed(range(length)):
        running = rewards[step].item() + gamma * following - values[step].item() + gamma * lam * running
        expected[step], following = running, values[step].item()
    assert gae(rewards, values, mask, gamma, lam).tolist() == approx(expected, abs=1e-5)


def test_leave_one_out_by_hand():
    rewards, mask = T([[[0.0, 1.0], [2.0, 0.0], [2.0, 4.0]]]), T([[[True, True], [True, False], [True, True]]])
    assert leave_one_out(rewards, mask).tolist() == [[[-3, -3], [-1.5, 0], [4.5, 4.5]]]
    assert leave_one_out(rewards[:, :1], mask[:, :1]).tolist() == [[[1, 1]]]


def test_whitening_ignores_padding_and_survives_equal_values():
    values, mask = T([1.0, 3.0, 99.0]), T([True, True, False])
    assert whiten(values, mask, moments(values, mask)).tolist() == approx([-1, 1, 0], abs=1e-5)
    assert whiten(torch.ones(3), mask, moments(torch.ones(3), mask)).tolist() == [0, 0, 0]


def test_contrastive_loss_by_hand():
    embeddings = T([[[0.0, 2.0], [3.0, 0.0], [1.0, 1.0]], [[1.0, 0.0], [0.0, 1.0], [1.0, 2.0]]], requires_grad=True)
    loss = contrastive_loss(embeddings, T([1, 0]), T([[True, False, True], [False, False, False]]), 0.5)
    first = -math.log(math.exp(1 / 0.5) / (math.exp(0 / 0.5) + math.exp(math.sqrt(0.5) / 0.5)))
    assert first < 0
    assert loss.item() == approx(first / 2)
    loss.backward()
    assert embeddings.grad[0].abs().sum() > 0
    assert embeddings.grad[1].abs().sum() == 0


def test_polarity_loss_skips_padding():
    assert polarity_loss(T([[0.5, 0.0, 7.0]]), T([[1.0, -1.0, 0.0]]), T([[1, 1, 0]])) == approx((0.25 + 1) / 2)


def test_sentiment_contrast_by_hand():
    def kl(weights, cosines):
        target = [weight / sum(weights) for weight in weights]
        fitted = [math.exp(cosine / 0.2) / sum(math.exp(other / 0.2) for other in cosines) for cosine in cosines]
        return sum(p * math.log(p / q) for p, q in zip(target, fitted, strict=True))

    loss = sentiment_contrast_loss(torch.eye(2), T([[3.0, 4.0], [0.0, 2.0]]), T([1.0, 0.0]), T([0.5, -1.0]), 0.2)
    rows = kl([math.exp(-0.5), math.exp(-2)], [0.6, 0]), kl([math.exp(-0.5), math.exp(-1)], [0.8, 1])
    assert loss.item() == approx(sum(rows) / 2, abs=1e-6)


def test_the_ranking_loss_by_hand_and_its_direction():
    logprobs = torch.tensor([[[-1.0, -3.0], [-1.0, -9.0], [-4.0, -4.0]]] * 2, requires_grad=True)
    mask = torch.tensor([[[True, True], [True, False], [True, True]]] * 2)
    loss = ranking_loss(logprobs, mask, torch.tensor([[1.0, 0.0, 0.0], [0.5, 0.5, 0.5]]))
    assert loss.item() == approx((math.log(1 + math.e) + math.log(1 + math.exp(-2))) / 2 / 2)
    loss.backward()
    assert logprobs.grad.sign().tolist() == [[[-1, -1], [1, 0], [1, 1]], [[0, 0]] * 3]
