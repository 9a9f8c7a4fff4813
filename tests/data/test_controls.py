import json

import pytest
import torch
from helpers import SMOKE, sft_trainer, tiny_policy, write_lines

from visp_trl import SarcasmGenerator, VispModel, load_posts
from visp_trl.data.controls import with_lengths, with_strengths
from visp_trl.data.demo import demo_folder
from visp_trl.policies.prompts import build_prompt
from visp_trl.sarcasm.extra_text import extra_posts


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


def test_lora_trains_and_saves_the_control_vectors(visp, tmp_path):
    flags = ["--use_peft", "--lora_export", "adapter", "--controls", "length", "--reward", "consensus"]
    visp(*SMOKE, *flags, "--output_dir", tmp_path)
    short, _, _, mild, strong = VispModel.from_pretrained(tmp_path / "model").control_vectors.weight.T
    assert short.any() and not mild.any() and not strong.any()


def test_a_model_without_controls_refuses_them(refused, run, posts, tmp_path):
    picture = ["--image", posts[0]["image"], "--target", "rain", "--ocr", ""]
    assert "--controls length" in refused("generate", "--model", run / "model", *picture, "--length", "short")
    assert "--controls strength" in refused(*SMOKE, "--strength", "mild", "--output_dir", tmp_path)


def test_extra_text_holds_no_known_or_held_out_post(tmp_path):
    posts = load_posts(demo_folder() / "posts.jsonl")
    new = "<user> so glad about the broken coffee machine !"
    table = [
        {"image_id": 1, "text": new, "label": 1, "split": "train"},
        {"image_id": 2, "text": "a plain coffee machine", "label": 0, "split": "train"},
        {"image_id": 3, "text": "lovely detector validation post", "label": 1, "split": "validation"},
        {"image_id": 4, "text": posts["test"][0]["text"].upper() + " #sarcasm", "label": 1, "split": "train"},
        {"image_id": 6, "text": posts["train"][0]["text"], "label": 1, "split": "train"},
        {"image_id": 7, "text": "so it is", "label": 1, "split": "train"},
    ]
    (extra,) = extra_posts(str(write_lines(tmp_path / "more.jsonl", table)), posts, 0)
    assert (extra["text"], extra["target"]) == (
        "@user so glad about the broken coffee machine!",
        "broken coffee machine",
    )
    assert extra["image"] in posts["train"]["image"]


def test_a_run_with_controls_and_extra_text(visp, refused, tmp_path):
    table = [{"text": f"such a lovely {thing} queue", "label": 1} for thing in ("bus", "bank", "shop")]
    flags = [*SMOKE, "--controls", "length", "strength", "--length", "short", "--output_dir", tmp_path / "run"]
    flags += ["--extra_text", write_lines(tmp_path / "more.jsonl", table)]
    visp(*flags)
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["stages"]["sft"]["training_posts"] == 2 * report["stages"]["ppo"]["training_posts"] + 3
    processor = SarcasmGenerator.from_pretrained(tmp_path / "run/model").processor
    assert (processor.controls, processor.decoding.length) == (["length", "strength"], "short")
    write_lines(tmp_path / "more.jsonl", table[1:])
    assert "the content of --extra_text" in refused(*flags)
