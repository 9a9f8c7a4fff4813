"""The linear-probe reward: its features, its ridge head and its cross-validation."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from tiny_models import tiny_vlm
from torch.testing import assert_close

from visp_trl.policies.probe import LIKELIHOODS, LinearProbeModel, completion_features
from visp_trl.sarcasm.linear_probe import cross_validate, fit_head


def test_features_by_hand():
    logprobs, states = torch.tensor([-1.0, -5, -2, -3, -4]), torch.tensor([[9.0, 9], [3, 4], [3, 4], [0, 2], [0, 5]])
    assert completion_features(logprobs, states).tolist() == pytest.approx([-15, 5, -3, -5, -4, -3, -3.5, 0.3, 0.9])
    assert completion_features(logprobs[:1], states[:1]).isfinite().all()


def test_a_comments_features_are_its_own_and_hold_the_policys_likelihood(posts):
    policy, processor = tiny_vlm()
    scorer = LinearProbeModel(policy, processor, "no", use_cache=False)
    rows = [posts[place] | {"text": text} for place, text in ((0, "great rain"), (1, "so nice"), (0, ""), (0, "a day"))]
    features = scorer.features(rows)
    assert_close(features, torch.cat([scorer.features([row]) for row in rows]), atol=1e-4, rtol=0)
    likelihood = policy(labels=processor.completion_labels(["so nice"]), **processor([posts[1]])).label_logprobs.sum()
    assert features[1, 0].item() == pytest.approx(likelihood.item(), abs=1e-4)


def test_the_head_is_scikit_learns_ridge_and_ignores_a_prompts_level():
    features, ratings = torch.randn(6, 5, 4) * torch.tensor([1, 10, 0.1, 0]), torch.randn(6, 5)
    inputs = (features - features.mean(1, keepdim=True)).flatten(0, 1)[:, :3].numpy()
    scale = inputs.std(0) * np.sqrt([1, 3, 3])
    expected = Ridge(2).fit(inputs / scale, (ratings - ratings.mean(1, keepdim=True)).flatten()).coef_ / scale
    head = fit_head(list(features + torch.arange(6)[:, None, None]), list(ratings + torch.randn(6, 1)), (1, 3))
    assert head.tolist() == pytest.approx([*expected, 0], rel=1e-3)


def test_cross_validation_finds_a_signal_and_is_not_fooled_by_a_picture_met_twice():
    features, pictures = torch.randn(60, 6, LIKELIHOODS + 400), [str(number // 2) for number in range(60)]
    features[1::2] = features[::2]

    def first_choice(signal):
        ratings = torch.where(signal > 0, 5.0, 1.0)[..., None].expand(-1, -1, 4)
        ratings = torch.cat([ratings, torch.ones(60, 6, 1)], 2)  # good, though none is sharp
        return cross_validate(list(features), list(ratings), pictures)["first_choice"]

    assert first_choice(features[..., 3]) > 0.9
    assert first_choice(torch.randn(30, 6).repeat_interleave(2, 0)) < 0.75
