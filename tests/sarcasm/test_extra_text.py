"""Extra text joins SFT, and holds no known or held-out post."""

import json

import pytest
from files import write_lines
from smoke_runs import SMOKE

from visp_trl import SarcasmGenerator, load_posts
from visp_trl.data.demo import demo_folder
from visp_trl.sarcasm.extra_text import extra_posts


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


@pytest.mark.slow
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
