"""A model records the examples that it learnt from, and is never scored on them unasked."""

import json
import shutil

import pytest
from files import read_lines, write_lines, write_posts
from smoke_runs import FAST_METRICS, SMOKE, inputs_of, report_in

from visp_trl import UserError, load_posts
from visp_trl.data.demo import demo_folder
from visp_trl.data.leaks.left_out import without_learnt
from visp_trl.data.leaks.near_duplicates import ExampleHashes
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.pipeline.stage_runner import record_policy


def test_every_stage_records_what_it_learnt_and_no_text(run):
    posts = load_posts(demo_folder() / "posts.jsonl")
    for stage in ("reward", "sft", "ppo", "model", "model/ranker/0"):
        learnt = Provenance.read(run / stage)
        for marks in (ExampleHashes(texts=learnt.trained.texts), ExampleHashes(pictures=learnt.trained.pictures)):
            assert [sum(marks.match(list(split))) for split in posts.values()] == [120, 0, 0], stage
        assert "weather" not in (run / stage / "learnt.json").read_text()
    assert Provenance.read(run / "model").through_rewards == Provenance.read(run / "reward").trained
    assert not Provenance.read(run / "sft").reward_models


def test_a_record_includes_what_the_starting_models_had_learnt(run, posts, tmp_path):
    data = write_posts(tmp_path, 10)
    labelled = write_lines(tmp_path / "l.jsonl", [row | {"label": n % 2} for n, row in enumerate(read_lines(data))])
    flags = {"sft_model": run / "sft", "dip_model": run, "output_dir": tmp_path / "run"}
    _, inputs = inputs_of(data=data, reward_data=labelled, **flags)
    inputs.reward_stage.record(tmp_path / "dip")
    record_policy(tmp_path / "policy", "ppo", inputs, rewards=["variety"])
    for name in ("dip", "policy"):
        trained = Provenance.read(tmp_path / name).trained
        assert all(trained.match([*posts, inputs.splits["train"][0]])) and trained.match(inputs.splits["test"]) == [
            False
        ]


def test_a_damaged_record_is_named(tmp_path):
    (tmp_path / "learnt.json").write_text('{"format_version": 1}')
    with pytest.raises(UserError, match=r"learnt\.json is damaged"):
        Provenance.read(tmp_path)


def test_posts_that_tuned_a_model_are_scored_only_as_validation(posts):
    learnt = Provenance(tuned=ExampleHashes.of(posts[:1]))
    assert [len(without_learnt(posts[:3], learnt, split)[0]) for split in ("validation", "test")] == [3, 2]


@pytest.mark.slow
def test_evaluate_splits_by_the_models_seed_and_leaves_out_what_its_reward_learnt(visp, refused, run, tmp_path):
    data, detector = write_posts(tmp_path, 40), shutil.copytree(run / "reward", tmp_path / "dip")
    test = list(load_posts(data, seed=7)["test"])
    Provenance(ExampleHashes.of(test[:1])).save(detector)
    flags = ["--data", data, "--reward", detector, "--ranker", "variety", "--seed", 7, "--sft_max_steps", 1]
    log = visp(*SMOKE, *flags, "--ppo_max_steps", 1, "--output_dir", tmp_path / "run")
    assert "know 1 of its 4 test rows" in log.err and "1 more examples are left out" in log.out
    model = shutil.copytree(tmp_path / "run/model", tmp_path / "elsewhere/model")
    visp("evaluate", "--model", model, "--data", data, *FAST_METRICS, "--output_dir", tmp_path / "model")
    files = ["--predictions", tmp_path / "run/predictions.jsonl", "--data", data, "--split", "test", "--seed", 7]
    visp("evaluate", *files, *FAST_METRICS, "--output_dir", tmp_path / "files")
    for folder in ("run", "model", "files"):
        report = report_in(tmp_path / folder)
        assert (report["posts"], report["left_out"]["ids"]) == (3, [test[0]["id"]])
    assert [row["id"] for row in read_lines(tmp_path / "model/predictions.jsonl")] == [row["id"] for row in test[1:]]
    assert "1 examples are left out" in visp("rating-sheet", *files, "--output_dir", tmp_path / "sheet").out


@pytest.mark.slow
def test_a_model_is_scored_on_its_training_posts_only_if_asked(visp, refused, run, posts, tmp_path):
    data = write_lines(tmp_path / "d.jsonl", [row | {"split": "test"} for row in posts[:3]])
    command = ["evaluate", "--model", run / "model", "--data", data, *FAST_METRICS, "--output_dir", tmp_path / "out"]
    assert "has learnt all 3 of these examples" in refused(*command)
    assert "3 of the references are also training examples" in visp(*command, "--score_learnt").out


def test_a_detector_that_only_measures_is_not_asked_about_posts_it_learnt(visp, run, posts, tmp_path):
    new = next(iter(load_posts(demo_folder() / "posts.jsonl")["test"]))
    rows = [row | {"split": "test", "prediction": row["text"]} for row in (posts[0], new)]
    data = write_lines(tmp_path / "d.jsonl", rows)
    flags = ["--detector", run / "reward", "--mixed_precision", "no", *FAST_METRICS, "--output_dir", tmp_path / "out"]
    assert "dip leaves out the 1 examples" in visp("evaluate", "--predictions", data, "--data", data, *flags).out
    scores = visp("score", "--reward", run / "reward", "--data", data, "--mixed_precision", "no").out.splitlines()
    assert report_in(tmp_path / "out")["metrics"]["dip"] == pytest.approx(json.loads(scores[1])["score"], abs=1e-6)
