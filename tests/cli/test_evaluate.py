"""`visp evaluate` matches predictions to their references, and repeats the report of a run."""

import json

import pytest
from files import write_lines, write_predictions
from pytest import approx
from smoke_runs import FAST_METRICS

from visp_trl import UserError
from visp_trl.data.demo import demo_folder
from visp_trl.reports.prediction_files import read_predictions


def test_a_leak_is_named_and_scored_apart(visp, posts, tmp_path):
    rows = [row | {"split": "test"} for row in posts[:5]]
    training = [row | {"id": f"copy-{row['id']}", "text": row["text"].upper(), "split": "train"} for row in rows[:2]]
    path = write_predictions(tmp_path / "p.jsonl", rows, lambda row: row["text"] if row in rows[:2] else "zzz")
    data = write_lines(tmp_path / "d.jsonl", rows + training)
    printed = visp("evaluate", "--predictions", path, "--data", data, "--output_dir", tmp_path, *FAST_METRICS).out
    assert "2 of the references are also training examples" in printed
    subsets = json.loads((tmp_path / "report.json").read_text())["subsets"]
    scores = [subsets[f"reference is {kind}"]["systems"]["p"]["bleu1"] for kind in ("in training", "new")]
    assert scores == approx([100, 0], abs=1e-3)


@pytest.mark.slow
def test_evaluating_a_saved_model_repeats_the_runs_report(visp, refused, run, tmp_path):
    flags = ["evaluate", "--model", run / "model", "--data", demo_folder() / "posts.jsonl", "--mixed_precision", "no"]
    printed = visp(*flags, "--skip_metrics", "meteor", "sent_bert", "--output_dir", tmp_path).out
    ours, theirs = (json.loads((folder / "report.json").read_text()) for folder in (tmp_path, run))
    assert ours["metrics"] == approx(theirs["metrics"], abs=1e-5)
    assert "Missing, incongruity" in printed and "--incongruity_model" in printed and "visp train-judge" in printed
    assert "--overwrite" in refused(*flags, "--output_dir", tmp_path)


def test_mismatched_ids_are_named(refused, posts, tmp_path):
    rows = [row | {"split": "test"} for row in posts[:3]]
    path = write_predictions(tmp_path / "p.jsonl", [rows[0], rows[0], rows[1], {"id": "stray"}], lambda row: "x")
    command = ["evaluate", "--predictions", path, "--data", write_lines(tmp_path / "d.jsonl", rows)]
    message = refused(*command, "--output_dir", tmp_path, *FAST_METRICS)
    assert (
        f"missing: {rows[2]['id']}" in message
        and "scored examples: stray" in message
        and f"repeated: {rows[0]['id']}" in message
    )


def test_predictions_are_texts_and_match_whole_numbers_however_they_are_written(tmp_path):
    rows, path = [{"id": "101"}, {"id": "102.0"}], tmp_path / "p.csv"
    path.write_text("id,prediction\n102,so\u00a0fun\n101.0,\n7,left out\n", encoding="utf-8")
    assert read_predictions(path, rows, left_out=["7", "8"]) == ["", "so fun"]
    lists = [{"id": 101, "prediction": ["Great day."]}, {"id": 102, "prediction": {"generated_text": "Nice."}}]
    with pytest.raises(UserError, match=r"line 1: `prediction` must be text.*\n.*line 2: `prediction` must be text"):
        read_predictions(write_lines(tmp_path / "p.jsonl", lists), rows)


def test_files_of_a_chat_table_are_compared_by_a_reward_that_gets_messages(visp, refused, tmp_path):
    rows = [
        {"id": str(n), "prompt": [{"role": "user", "content": f"{n} + {n}?"}], "solution": str(2 * n)}
        for n in range(12)
    ]
    (tmp_path / "exact.py").write_text(
        "def reward(prompts, completions, solution, **_):\n"
        "    assert prompts[0][0]['role'] == 'user'\n"
        "    return [float(turns[0]['content'] == wanted) for turns, wanted in zip(completions, solution)]\n"
    )
    sums = write_predictions(tmp_path / "sums.jsonl", rows, lambda row: row["solution"])
    squares = write_predictions(tmp_path / "squares.jsonl", rows, lambda row: str(int(row["id"]) ** 2))
    command = ["evaluate", "--predictions", sums, squares, "--data", write_lines(tmp_path / "d.jsonl", rows)]
    command += ["--reward", tmp_path / "exact.py", "--output_dir", tmp_path / "out"]
    assert "--top_k has no effect" in refused(*command, "--top_k", 3)
    assert "Against squares, it wins on exact." in visp(*command).out
    scores = json.loads((tmp_path / "out/report.json").read_text())["answers"]["scores"]
    assert scores == {"sums": {"exact": 1}, "squares": {"exact": approx(2 / 12)}}


def test_files_can_name_their_task(visp, posts, tmp_path):
    path, data = write_predictions(tmp_path / "p.jsonl", posts[:3], lambda row: "x"), tmp_path / "d.jsonl"
    command = ["evaluate", "--predictions", path, "--data", write_lines(data, posts[:3]), "--split", "all"]
    visp(*command, "--task", "custom", "--output_dir", tmp_path, *FAST_METRICS)
    assert list(json.loads((tmp_path / "report.json").read_text())["floors"]) == ["echo", "fixed"]
