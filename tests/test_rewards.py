import math

import pytest
import torch
from helpers import ROOT
from PIL import Image
from pytest import approx
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from visp_trl import UserError, load_rewards
from visp_trl.models.pretrained import locate
from visp_trl.scoring.mix import Reward, RewardMix


def score(mix, rows, texts, ids=None):
    return RewardMix.of(mix).score(
        rows, [f"prompt {index}" for index in range(len(rows))], texts, ids or [[5]] * len(texts)
    )


def test_a_reward_gets_every_column_once_for_each_completion(posts):
    seen = {}

    def spy(**arguments):
        seen.update(arguments)
        return torch.arange(4)

    assert score(spy, [posts[0] | {"mood": 1}, posts[1] | {"mood": 2}], list("abcd")).total == [0, 1, 2, 3]
    assert (seen["mood"], seen["completions"]) == ([1, 1, 2, 2], list("abcd"))
    assert seen["prompts"] == ["prompt 0", "prompt 0", "prompt 1", "prompt 1"]
    assert seen["text"][2] == posts[1]["text"]
    assert isinstance(seen["images"][0], Image.Image) and seen["images"][0] is seen["images"][1]


def test_rewards_mix_by_weight_and_none_does_not_apply(posts):
    mix = RewardMix([Reward("a", lambda **_: [1, None, None], 2.0), Reward("b", lambda **_: [4, 4, None], -0.25)])
    total, parts = score(mix, posts[:1], list("xyz"))
    assert total == approx([1, -1, math.nan], nan_ok=True)
    assert parts["a"] == approx([1, math.nan, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, **_: [0, math.nan], "returned nan for the completion 'bad' of post board-0"),
        (lambda completions, **_: [0, "high"], "returned 'high' for the completion 'bad'"),
        (lambda completions, **_: [0], "returned 1 scores for 2 completions"),
        (lambda completions, **_: 0.5, "returned 0.5 for 2 completions"),
        (
            lambda completions, **_: [1 / (text != "bad") for text in completions],
            "ZeroDivisionError.*'bad' of post board-0",
        ),
        (lambda completions: [0, 0], r"TypeError.*\*\*kwargs"),
    ],
)
def test_a_broken_reward_is_named_with_its_sample(posts, function, message):
    with pytest.raises(UserError, match=f"`mine`.*{message}"):
        score(RewardMix([Reward("mine", function)]), posts[:2], ["good", "bad"])


def test_the_example_plugins(posts, monkeypatch):
    monkeypatch.chdir(ROOT)
    mix = load_rewards(["repetition", "length=0.5", "rewards/mentions_target.py", "no_hashtags"])
    rows = [posts[0] | {"target": "the slow train"}, posts[0] | {"target": "the"}]
    _, parts = score(mix, rows, ["Love this train #blessed", "fine"], [[7] * 6, list(range(32))])
    assert parts["repetition"] == [-0.75, 0]
    assert parts["length"] == [0, -0.5]
    assert parts["mentions_target"] == approx([0.5, math.nan], nan_ok=True)
    assert parts["no_hashtags"] == [-0.25, 0]
    assert [reward.weight for reward in mix.rewards] == [1, 0.5, 1, 1]


@pytest.mark.parametrize(
    ("labels", "chosen"), [(["a", "b"], 1), (["irony", "non_irony"], 0), (["joy", "Sarcastic", "fear"], 1)]
)
def test_a_text_classifier_gives_its_sarcastic_class(tmp_path, posts, labels, chosen):
    model = AutoModelForSequenceClassification.from_pretrained(locate("tiny:bert"), id2label=dict(enumerate(labels)))
    model.classifier.weight.data.normal_()
    tokenizer = AutoTokenizer.from_pretrained(locate("tiny:bert"))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    texts = ["what a lovely day for it", "rain"]
    expected = [model(**tokenizer(text, return_tensors="pt")).logits.softmax(-1)[0, chosen].item() for text in texts]
    assert score(load_rewards([str(tmp_path)]), posts[:1], texts).total == approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lenght", "Did you mean length"),
        ("length=heavy", "not a number"),
        ("nowhere.py", "does not exist"),
        ("dip", "visp train-dip"),
        ("nobody/nothing", "Cannot load the model `nobody/nothing`"),
        ("visp_trl/errors.py", "must define `reward"),
    ],
)
def test_a_wrong_spec(monkeypatch, spec, message):
    monkeypatch.chdir(ROOT)
    with pytest.raises(UserError, match=message):
        load_rewards([spec])


def test_a_model_without_a_trained_head_is_no_reward():
    with pytest.raises(UserError, match="neither a trained DIP nor a text classifier"):
        load_rewards([locate("tiny:bert")])
