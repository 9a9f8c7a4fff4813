"""Rewards are loaded from their SPECs, called with every column, and summed by weight."""

import math

import numpy as np
import pytest
import torch
from files import ROOT
from PIL import Image
from pytest import approx
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from visp_trl import UserError, load_rewards
from visp_trl.data import images
from visp_trl.models.pretrained import locate
from visp_trl.scoring.plugins import FunctionReward
from visp_trl.scoring.weighted_sum import WeightedReward, WeightedSum


def weighted(name, function, weight=1.0, **traits):
    reward = FunctionReward(function)
    vars(reward).update(traits)
    return WeightedReward(name, reward, weight)


def score(mix, rows, texts, ids=None):
    return WeightedSum.of(mix).score(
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
    mix = WeightedSum([weighted("a", lambda **_: [1, None, None], 2.0), weighted("b", lambda **_: [4, 4, None], -0.25)])
    total, parts = score(mix, posts[:1], list("xyz"))
    assert total == approx([1, -1, math.nan], nan_ok=True)
    assert parts["a"] == approx([1, math.nan, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions, **_: [0, math.nan], "returned nan for the completion 'bad' of row board-0"),
        (lambda completions, **_: [0, "high"], "returned 'high' for the completion 'bad'"),
        (lambda completions, **_: [0], "returned 1 scores for 2 completions"),
        (lambda completions, **_: [0, torch.ones(2)], r"returned tensor\(\[1., 1.\]\) for the completion 'bad'"),
        (lambda completions, **_: 0.5, "returned 0.5 for 2 completions"),
        (
            lambda completions, **_: [1 / (text != "bad") for text in completions],
            "ZeroDivisionError.*'bad' of row board-0",
        ),
        (lambda completions: [0, 0], r"TypeError.*\*\*kwargs"),
    ],
)
def test_a_broken_reward_is_named_with_its_sample(posts, function, message):
    with pytest.raises(UserError, match=f"`mine`.*{message}"):
        score(WeightedSum([weighted("mine", function)]), posts[:2], ["good", "bad"])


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


@pytest.mark.parametrize("returned", [[np.ones(1), torch.tensor([[2.0]])], torch.tensor([[1.0], [2.0]])])
def test_an_array_of_one_number_is_that_score(returned):
    assert score(lambda **_: returned, [{}], ["a", "b"]).total == [1, 2]


def test_what_a_reward_does_to_a_cell_or_an_option_stays_with_that_comment(tmp_path):
    (tmp_path / "greedy.py").write_text(
        "def reward(boxes, completion_ids, spare, **_):\n"
        "    extra = spare.pop()\n"
        "    return [cell['left'].pop() + ids.pop() + extra for cell, ids in zip(boxes, completion_ids)]\n"
    )
    spec, rows, ids = str(tmp_path / "greedy.py"), [{"boxes": {"left": [1, 2]}}], [[10, 20], [10, 20]]
    mix = load_rewards([spec, spec], options={spec: {"spare": [100, 200]}})
    for _ in range(2):
        assert score(mix, rows, ["a", "b"], ids).parts == {"greedy": [222, 222], "greedy_2": [222, 222]}


def test_a_reward_file_turns_gradients_off_only_for_itself(tmp_path):
    (tmp_path / "frozen.py").write_text(
        "import torch\ntorch.set_grad_enabled(False)\nweight = torch.ones(1, requires_grad=True)\n"
        "def reward(**_):\n    scores = (2 * weight).numpy()\n    torch.set_grad_enabled(False)\n    return scores\n"
    )
    with torch.enable_grad():
        mix = load_rewards([str(tmp_path / "frozen.py")])
        assert torch.is_grad_enabled()
        assert score(mix, [{}], ["a"]).total == [2]
        assert torch.is_grad_enabled()


def test_pictures_are_decoded_only_for_a_reward_that_reads_them_and_are_its_own(posts, monkeypatch):
    decoded, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda path, **options: decoded.append(path) or decode(path, **options))
    assert (score(load_rewards(["variety", "coverage"]), posts[:2], ["a", "b"]).total, decoded) == ([0, 0], [])

    def shrinks(images, **_):
        widths = [image.width for image in images]
        images[0].thumbnail((4, 4))
        return widths

    width = Image.open(posts[0]["image"]).width
    assert score([shrinks, shrinks], posts[:1], ["a"]).parts == {"shrinks": [width], "shrinks_2": [width]}


def test_rows_with_equal_image_files_share_an_image_that_is_read_once(tmp_path, monkeypatch):
    for name, colour in {"red": "red", "blue": "blue", "copy": "red"}.items():
        Image.new("RGB", (4, 4), colour).save(tmp_path / f"{name}.png")
    rows = [{"image": str(tmp_path / f"{name}.png")} for name in ("red", "blue", "copy", "blue", "red")]
    decoded, decode = [], images._decode
    monkeypatch.setattr(images, "_decode", lambda path, **options: decoded.append(path.stem) or decode(path, **options))

    def redness(images, **_):
        distinct = {id(image): image for image in images}
        red = {key: image.getpixel((0, 0))[0] for key, image in distinct.items()}
        return [red[id(image)] for image in images]

    assert score(redness, rows, list("abcde")).total == [255, 0, 255, 0, 255]
    assert decoded == ["red", "blue"]


@pytest.mark.parametrize(("name", "expected"), [("consensus", [0, 0, 0, 0]), ("variety", [-1, -1, -1, -1])])
def test_two_rows_with_one_image_and_prompt_and_no_id_are_still_two_examples(posts, name, expected):
    rows = [{"image": posts[0]["image"]}] * 2
    assert load_rewards([name]).score(rows, ["same", "same"], ["a", "b", "a", "b"], None).total == expected


def test_one_file_holds_several_rewards_under_their_own_names(tmp_path):
    file = tmp_path / "checks.py"
    file.write_text(
        "def letters(completions, **_): return [len(text) for text in completions]\n"
        "def right(completions, answer, **_): return [text == key for text, key in zip(completions, answer)]\n"
    )
    total = load_rewards([f"{file}:letters=0.5", f"{file}:right=10"])
    assert [reward.name for reward in total.rewards] == ["letters", "right"]
    assert total(prompts=["a", "b"], completions=["red", "blue"], answer=["red", "red"]) == [11.5, 2]
    with pytest.raises(UserError, match=r"must define `wrong\("):
        load_rewards([f"{file}:wrong"])
