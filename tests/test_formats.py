"""What a release stored must open in every later one. Never regenerate these files: add a folder for a new format."""

import json

from helpers import ROOT
from pytest import approx

from visp_trl import SarcasmGenerator, load_posts, load_settings

FORMAT_1 = ROOT / "tests/fixtures/format_1"


def outputs(folder):
    posts = [row for split in load_posts(folder / "prepared").values() for row in split]
    generator = SarcasmGenerator.from_pretrained(folder / "model", precision="no", device="cpu")
    labels = generator.processor.encode_comments([row["text"] for row in posts])
    best = [candidates[0] for candidates in generator.batch(posts, decoding="greedy")]
    return {
        "prompts": [generator.processor.prompt(row) for row in posts],
        "comments": [candidate.text for candidate in best],
        "scores": [candidate.score for candidate in best],
        "logprobs": generator.model(labels=labels, **generator.processor(posts)).label_logprobs.flatten().tolist(),
    }


def test_a_model_and_prepared_data_of_format_1_give_the_same_outputs():
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    for name, values in outputs(FORMAT_1).items():
        assert values == approx(expected[name], abs=1e-4), name


def test_a_config_of_format_1():
    settings = load_settings(FORMAT_1 / "config.yaml")
    assert (settings.text_model, settings.ppo.k, settings.ppo.kl_coef, settings.dip.max_steps) == (
        "tiny:bart",
        3,
        0.05,
        6,
    )
