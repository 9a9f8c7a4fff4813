"""Control labels for length and strength reach the prompt and steer the completion."""

import pytest
import torch
from smoke_runs import SMOKE
from tiny_models import tiny_policy
from tiny_trainers import sft_trainer

from visp_trl import SarcasmGenerator, VispModel
from visp_trl.data.controls import with_lengths, with_strengths
from visp_trl.policies.prompts import build_prompt


def test_controls_stand_between_the_target_and_the_extras():
    row = {"target": "rain", "ocr": "90%", "asked_length": "short", "asked_strength": "any"}
    start = "The target of sarcasm is rain. Write a sarcastic comment based on this."
    assert build_prompt(row, ["ocr"], ["strength", "length"]) == f"{start} Length: short. OCR text: 90%"
    assert build_prompt(row, ["ocr"]) == f"{start} OCR text: 90%"


@pytest.mark.parametrize(("count", "label"), [(10, "short"), (11, "medium"), (19, "medium"), (20, "long")])
def test_most_posts_get_their_length(count, label):
    labels = [row["asked_length"] for row in with_lengths([{"text": "word ! " * count}] * 200, 0)]
    assert set(labels) == {label, "any"} and 25 < labels.count("any") < 55


def test_strength_is_the_outer_thirds():
    labelled = with_strengths([{}] * 6, [5, 0, 3, 1, 4, 2])
    assert [row["asked_strength"] for row in labelled] == ["strong", "mild", "any", "mild", "strong", "any"]
    assert {row["asked_strength"] for row in with_strengths([{}] * 3, [1, 1, 1])} == {"any"}


@pytest.mark.slow
def test_a_model_learns_to_obey_both_controls(tmp_path, posts):
    policy = tiny_policy(fusion="none", controls=["length", "strength"], extractors={})
    answers = {("short", "mild"): "rain", ("long", "mild"): "rain again today"}
    answers |= {("short", "strong"): "great", ("long", "strong"): "great lovely day"}
    rows = [
        posts[0] | {"text": text, "asked_length": length, "asked_strength": strength}
        for (length, strength), text in answers.items()
    ]
    sft_trainer(tmp_path, rows, policy, max_steps=200, per_device_train_batch_size=4, learning_rate=5e-3).train()
    generator = SarcasmGenerator(*policy, precision="no")
    for (length, strength), text in answers.items():
        assert (
            generator(posts[0]["image"], posts[0]["target"], length=length, strength=strength, decoding="greedy")
            == text
        )


@pytest.mark.parametrize("text", ["bart", "t5"])
def test_each_label_shifts_the_encoded_prompt_by_its_own_vector(posts, text):
    model, processor = tiny_policy(text, controls=["length", "strength"])
    asked = [{}, {"asked_length": "any"}, {"asked_length": "short"}, {"asked_length": "long", "asked_strength": "mild"}]
    prompt = processor([posts[0] | labels for labels in asked])
    with torch.no_grad():
        model.control_vectors.weight.zero_()
        before = model.encode(**prompt).states
        model.control_vectors.weight += torch.tensor([1, 2, 4, 8, 16]) / 30
        shift = model.encode(**prompt).states - before
    torch.testing.assert_close(shift, torch.tensor([0.0, 0, 1, 12])[:, None, None].expand_as(shift))


@pytest.mark.slow
def test_lora_trains_and_saves_the_control_vectors(visp, tmp_path):
    flags = ["--use_peft", "--lora_export", "adapter", "--controls", "length", "--reward", "consensus"]
    visp(*SMOKE, *flags, "--output_dir", tmp_path)
    short, _, _, mild, strong = VispModel.from_pretrained(tmp_path / "model").control_vectors.weight.T
    assert short.any() and not mild.any() and not strong.any()


def test_a_model_without_controls_refuses_them(refused, run, posts, tmp_path):
    picture = ["--image", posts[0]["image"], "--target", "rain", "--ocr", ""]
    assert "--controls length" in refused("generate", "--model", run / "model", *picture, "--length", "short")
    assert "--controls strength" in refused(*SMOKE, "--strength", "mild", "--output_dir", tmp_path)
