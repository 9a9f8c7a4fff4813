"""Sampling and beam search follow the model's distribution, whatever the batch."""

from collections import Counter
from itertools import product

import pytest
import stock
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from tiny_models import tiny_policy
from torch.testing import assert_close

from visp_trl import UserError
from visp_trl.generation import sampler
from visp_trl.generation.beams import beam_search
from visp_trl.generation.sampler import draw, sample
from visp_trl.models.kernels import tune_linear_layers
from visp_trl.policies.distribution import PackedTargets, SamplingRules, projected_logprobs, token_logprobs
from visp_trl.policies.interface import Step


def samples_of(model, processor, rows, rules, k=4, seeds=None):
    return sample(model, processor(rows), k, rules, seeds or range(len(rows)))


@pytest.mark.parametrize("text", ["bart", "t5"])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.6}, {"top_k": 5}, {"min_new_tokens": 4, "temperature": 1.5}])
def test_sampled_and_rescored_logprobs_and_values_agree(posts, text, options):
    model, processor = tiny_policy(text, lively=True)
    model.set_value_head(True)
    model.value_head.weight.data.normal_()
    drawn = samples_of(model, processor, posts[:3], processor.sampling_rules(**options))
    outputs = model(candidates=drawn.candidates, **processor(posts[:3]))
    assert_close(outputs.logprobs, drawn.logprobs, atol=1e-4, rtol=0)
    assert_close(outputs.values, drawn.values, atol=1e-4, rtol=0)
    assert drawn.candidates.mask.sum(-1).min() > options.get("min_new_tokens", 0)


def test_forced_tokens_are_neither_drawn_nor_scored(posts):
    model, processor = tiny_policy(lively=True)
    assert model.config.decoder_prefix == [2, 0]
    assert tiny_policy("t5")[0].config.decoder_prefix == [1]
    drawn = samples_of(model, processor, posts[:4], processor.sampling_rules(), k=8)
    comments = drawn.token_lists()
    assert not {0, 1, 3} & {token for comment in comments for token in comment}
    assert all(2 not in comment[:-1] for comment in comments)
    assert {len(comment) for comment in comments if comment[-1] != 2} == {10}
    assert drawn.logprobs[drawn.candidates.mask].max() < 0
    assert drawn.logprobs[~drawn.candidates.mask].eq(0).all()


def test_whole_comments_follow_the_models_distribution(posts):
    model, processor = tiny_policy(lively=True)
    model.text_model.final_logits_bias[0, 2] = 0
    allowed, draws = (2, 40, 300, 700), 4000
    banned = tuple(set(range(processor.vocabulary_size)) - set(allowed))
    rules = SamplingRules((2,), banned, max_new_tokens=2)
    comments = [(2,), *product(allowed[1:], allowed)]
    ids = torch.tensor([[[*comment, 2][:2] for comment in comments]])
    scored = stock.teacher_force(model, stock.encode(model, processor(posts[:1])), ids, rules).logprobs[0]
    chances = torch.stack(
        [row[: len(comment)].sum().exp() for row, comment in zip(scored, comments, strict=True)]
    ).double()
    assert chances.sum().item() == pytest.approx(1, abs=1e-4)
    counts = Counter(map(tuple, samples_of(model, processor, posts[:1], rules, k=draws).token_lists()))
    observed = [counts[comment] for comment in comments]
    assert chisquare(observed, (chances / chances.sum() * draws).tolist()).pvalue > 0.01
    assert chisquare(observed).pvalue < 1e-6


def test_draws_follow_the_softmax_across_blocks():
    logits = torch.randn(600)
    tokens, logprobs = draw(logits.expand(30_000, -1).clone(), torch.rand(30_000, 2))
    assert chisquare(tokens.bincount(minlength=600), logits.double().softmax(0) * 30_000).pvalue > 0.01
    assert_close(logprobs, logits.log_softmax(0)[tokens])


@given(
    st.sets(st.integers(0, 599), min_size=1, max_size=4),
    st.lists(st.sampled_from([0, 0.5, 1 - 2**-24]), min_size=2, max_size=2),
)
def test_an_impossible_token_is_never_drawn(possible, noise):
    logits = torch.full((1, 600), -torch.inf)
    logits[0, list(possible)] = 0
    assert draw(logits, torch.tensor([noise], dtype=torch.float32))[0].item() in possible


def test_comments_depend_on_the_seed_and_not_on_the_batch_or_on_when_rows_are_dropped(posts, monkeypatch):
    model, processor = tiny_policy(lively=True)
    rules, before = processor.sampling_rules(), torch.get_rng_state()
    together = samples_of(model, processor, posts[:3], rules, seeds=[5, 6, 7]).token_lists()
    assert torch.equal(torch.get_rng_state(), before)
    assert samples_of(model, processor, posts[1:2], rules, seeds=[6]).token_lists() == together[4:8]
    assert samples_of(model, processor, posts[1:2], rules, seeds=[9]).token_lists() != together[4:8]
    monkeypatch.setitem(sampler._STEPS_BETWEEN_DROPS, "cpu", 4)
    assert samples_of(model, processor, posts[:3], rules, seeds=[5, 6, 7]).token_lists() == together


def test_top_1_sampling_equals_transformers_greedy_search(posts, monkeypatch):
    model, processor = tiny_policy(lively=True)
    rules = processor.sampling_rules(top_k=1, min_new_tokens=5)
    ours = samples_of(model, processor, posts[:3], rules, k=1).candidates
    config = stock.GenerationConfig
    monkeypatch.setattr(
        stock, "GenerationConfig", lambda **options: config(**options | {"do_sample": False, "top_k": None})
    )
    ids, mask = stock.generate(model, processor(posts[:3]), 1, rules)
    assert ours.ids.tolist() == (ids * mask).tolist()


@pytest.mark.parametrize("with_support", [False, True])
def test_the_chunked_projection_has_autograds_gradients(with_support):
    states, weight, bias = (
        torch.randn(40, 8, requires_grad=True),
        torch.randn(30, 8, requires_grad=True),
        torch.randn(30),
    )
    ids, upstream = torch.randint(5, 20, (40,)), torch.randn(40)
    support = torch.stack([ids, ids + 1, ids + 7], 1) if with_support else None
    targets = PackedTargets(ids, torch.arange(40) % 4, SamplingRules((2,), (0, 1), 0.7, min_new_tokens=2), support)
    ours, plain = projected_logprobs(states, weight, bias, targets), token_logprobs(states @ weight.T + bias, targets)
    assert_close(ours, plain)
    gradients = [torch.autograd.grad(result, (states, weight), upstream) for result in (ours, plain)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bias", [True, False])
def test_the_decoding_layer_equals_a_plain_one(bias):
    layer, states = torch.nn.Linear(24, 40, bias), torch.randn(1, 5, 24)
    expected = layer(states)
    tune_linear_layers(layer)
    with torch.no_grad():
        assert_close(layer(states), expected)
    assert layer(states).requires_grad


def test_beams_equal_transformers_own(posts):
    model, processor = tiny_policy(lively=True)
    rules, prompt = processor.sampling_rules(min_new_tokens=1), processor(posts[:3])
    states, mask = stock.encode(model, prompt)
    options = {"num_beams": 4, "num_return_sequences": 3, "min_new_tokens": 1, "max_new_tokens": 10, "pad_token_id": 2}
    model.text_model.generation_config = stock.GenerationConfig(
        **options, suppress_tokens=list(rules.banned_token_ids), decoder_start_token_id=2, eos_token_id=2
    )
    inputs = {"encoder_outputs": stock.BaseModelOutput(states), "decoder_input_ids": torch.tensor([[2, 0]] * 3)}
    theirs = model.text_model.generate(**inputs, attention_mask=mask)[:, 2:].tolist()
    assert beam_search(model, prompt, 3, rules) == [ids[: ids.index(2) + 1] if 2 in ids else ids for ids in theirs]


@pytest.mark.parametrize("vocabulary", [512, 600])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
@pytest.mark.parametrize("method", ["sample", "sample on an accelerator", "greedy", "beam"])
def test_logits_that_are_not_finite_are_one_clear_error(monkeypatch, vocabulary, broken, method):
    class Overflowing:
        """Its second step has one broken logit."""

        device, value_head = torch.device("cpu"), None

        def start(self):
            return self, Step(-torch.arange(vocabulary).float()[None], torch.zeros(1, 1))

        def select(self, rows):
            pass

        def step(self, tokens):
            logits = torch.zeros(vocabulary, vocabulary)[tokens]
            logits[-1, 7] = broken
            return Step(logits, torch.zeros(len(tokens), 1))

    if "accelerator" in method:
        monkeypatch.setattr(sampler, "_STEPS_BETWEEN_DROPS", {})
    rules = SamplingRules((100,), top_k=int(method == "greedy"), max_new_tokens=3)
    with pytest.raises(UserError, match=r"logits are not finite.*bf16"):
        beam_search(Overflowing(), {}, 2, rules) if method == "beam" else sample(Overflowing(), {}, 2, rules, [0])
