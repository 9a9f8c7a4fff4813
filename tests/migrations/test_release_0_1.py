"""What a release stored must open in every later one. Never regenerate these files: add a folder for a new format."""

import json
import shutil

import pytest
from files import ROOT, read_lines, write_lines, write_posts
from pytest import approx
from smoke_runs import FAST_METRICS, report_in

from visp_trl import SarcasmGenerator, VispModel, VispProcessor, load_posts, load_settings
from visp_trl.cli import main
from visp_trl.data.examples import read_examples
from visp_trl.migrations.splits import splits_0_1

FORMAT_1 = ROOT / "tests/fixtures/release_0_1"
# Version 0.1.0 wrote all of `work/`, and expected.json from runs that it did not stop.
WORK = FORMAT_1 / "work"


def outputs(folder):
    posts = [row for split in load_posts(folder / "prepared").values() for row in split]
    generator = SarcasmGenerator.from_pretrained(folder / "model", precision="no", device="cpu")
    labels = generator.processor.completion_labels([row["text"] for row in posts])
    labels = labels[:, : generator.processor.max_new_tokens]  # the release scored no further
    best = [candidates[0] for candidates in generator.batch(posts, decoding="greedy")]
    return {
        "prompts": [generator.processor.prompt(row) for row in posts],
        "comments": [candidate.text for candidate in best],
        "scores": [candidate.score for candidate in best],
        "logprobs": generator.model(labels=labels, **generator.processor(posts)).label_logprobs.flatten().tolist(),
    }


def test_a_model_and_prepared_data_of_format_1_give_the_same_outputs():
    assert_close(outputs(FORMAT_1), json.loads((FORMAT_1 / "expected.json").read_text()))


def test_a_config_of_format_1():
    settings = load_settings(FORMAT_1 / "config.yaml")
    assert (settings.text_model, settings.ppo.k, settings.ppo.kl_coef, settings.dip.max_steps) == (
        "tiny:bart",
        3,
        0.05,
        6,
    )


@pytest.fixture
def work(tmp_path):
    """A copy of a user's folder. Runs and adapters hold absolute paths, which are committed as `/WORK`."""
    folder = shutil.copytree(WORK, tmp_path / "work")
    for file in [*folder.rglob("*.json"), *folder.rglob("*.yaml")]:
        file.write_text(file.read_text().replace("/WORK", str(folder)))
    return folder


def expected(name):
    return json.loads((WORK / "expected.json").read_text())[name]


def assert_close(found, wanted):
    assert found.keys() == wanted.keys()
    for name, values in found.items():
        assert values == approx(wanted[name], abs=1e-4), name


def policy_outputs(work, model):
    posts = list(load_posts(work / "posts.jsonl")["test"])
    processor = VispProcessor.from_pretrained(model)
    labels = processor.completion_labels([row["text"] for row in posts])
    scored = VispModel.from_pretrained(model)(labels=labels, **processor(posts))
    generator = SarcasmGenerator.from_pretrained(model, precision="no", device="cpu")
    candidates = [candidate for candidates in generator.batch(posts, seed=0) for candidate in candidates]
    return {
        "logprobs": scored.label_logprobs.flatten().tolist(),
        "comments": [candidate.text for candidate in candidates],
        "scores": [candidate.score for candidate in candidates],
    }


def dip_outputs(work):
    source = ["--reward", str(work / "stopped/reward"), "--data", str(work / "posts.jsonl")]
    main(["score", *source, "--use_cpu", "--output", str(work / "scores.jsonl")])
    return {row["id"]: row["score"] for row in read_lines(work / "scores.jsonl")}


def run_outputs(work, run):
    steps = [line for line in read_lines(run / "metrics.jsonl") if line["stage"] == "ppo" and "kl" in line]
    return policy_outputs(work, run / "model") | {
        **{name: [line[name] for line in steps] for name in ("step", "loss", "reward", "kl", "ppo_weight")},
        "rollouts": [
            candidate["text"] for line in read_lines(run / "samples.jsonl") for candidate in line["candidates"]
        ],
        "predictions": [line["prediction"] for line in read_lines(run / "predictions.jsonl")],
    }


def test_an_adapter_of_format_1_gives_the_same_outputs(work):
    assert_close(policy_outputs(work, work / "adapter"), expected("adapter"))


def test_a_dip_of_format_1_gives_the_same_scores(work):
    assert dip_outputs(work) == approx(expected("dip"), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["stopped", "stopped_with_lora"])
def test_a_run_of_format_1_that_stopped_in_ppo_ends_as_it_would_have(work, visp, name):
    visp("train", "--config", work / name / "config.yaml")
    assert json.loads((work / name / "ppo/result.json").read_text())["resumed_at_step"] == 2
    assert_close(run_outputs(work, work / name), expected(name))


@pytest.mark.slow
def test_a_model_of_format_1_is_scored_by_its_runs_seed_and_says_what_is_unchecked(visp, tmp_path):
    data, run = write_posts(tmp_path, 30), tmp_path / "run"
    rows = read_lines(data)
    test = [row["id"] for row in splits_0_1(read_examples(data), 7).test]
    next(row for row in rows if row["id"] not in test)["image"] = f"{test[0].split('-')[0]}.png"
    write_lines(data, rows)
    shutil.copytree(ROOT / "tests/fixtures/release_0_1/model", run / "model")
    command = [
        "evaluate",
        "--model",
        run / "model",
        "--data",
        data,
        *FAST_METRICS,
        "--overwrite",
        "--output_dir",
        tmp_path / "out",
    ]
    assert "its posts cannot be left out" in visp(*command).out

    (run / "run.json").write_text("{}")
    (run / "config.yaml").write_text(f"seed: 7\ndata: {data}\nreward: [variety]\n")
    assert "config.yaml" in visp(*command).out
    assert [row["id"] for row in read_lines(tmp_path / "out/predictions.jsonl")] == test[1:]
    assert report_in(tmp_path / "out")["left_out"]["trained_on"] == 1
