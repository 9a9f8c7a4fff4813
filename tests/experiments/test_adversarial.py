"""Adversarial rounds retrain the detector on what the policy generates."""

import json

import pytest
from files import read_lines, same_weights

from visp_trl import load_posts, load_rewards
from visp_trl.data.demo import demo_folder


@pytest.mark.slow
def test_the_detector_learns_to_reject_the_policy_and_a_second_call_trains_nothing(visp, refused, run, tmp_path):
    flags = ["adversarial", "--start", run, "--posts", 24, "--output_dir", tmp_path, "--ppo_max_steps", 2]
    flags += ["--dip_max_steps", 50, "--dip_learning_rate", 3e-3, "--dip_head_learning_rate", 3e-3]
    visp(*flags)
    tables = [read_lines(tmp_path / f"round-{number}.jsonl") for number in (1, 2)]
    real, written = ([row for row in tables[0] if row["id"].startswith(kind)] for kind in ("real-", "written-"))
    assert {row["text"] for row in real} <= set(load_posts(demo_folder() / "posts.jsonl")["train"]["text"])
    assert ({row["label"] for row in real}, {row["label"] for row in written}) == ({1}, {0})

    # Round 2's samples are new to round 1's detector.
    fresh = [row for row in tables[1] if row["id"].startswith(("real-", "written-"))]

    def gap(detector):
        scores = load_rewards([str(detector)]).score(fresh, [""] * len(fresh), [row["text"] for row in fresh], None)
        return (sum(scores.total[::2]) - sum(scores.total[1::2])) / (len(fresh) / 2)

    assert gap(tmp_path / "round-1/reward") > gap(run / "reward") + 0.2
    last = tmp_path / "round-2"
    assert same_weights(last / "model/ranker/0/model.safetensors", last / "reward/model.safetensors")
    assert json.loads((last / "report.json").read_text())["stages"].keys() == {"reward", "ppo"}
    assert visp(*flags).err.count("is finished already") == 4
    assert "--posts: was 24, now 48" in refused(*flags, "--posts", 48)


def test_it_needs_a_run_with_its_own_detector(refused, run, tmp_path):
    assert "not a run's folder" in refused("adversarial", "--start", tmp_path)
    assert "Keep `dip`" in refused("adversarial", "--start", run, "--reward", "variety", "--output_dir", tmp_path)
