"""A report quotes only what the model would show, and follows a judge that changes."""

import json
import shutil

import pytest
import torch
from files import read_lines, write_lines
from smoke_runs import SMOKE
from tiny_models import classifier

from visp_trl.cli import main
from visp_trl.policies.processor import PolicyProcessor

FLAGGED = "rain"
FAST = ["--skip_metrics", "meteor", "sent_bert", "incongruity"]


@pytest.fixture(scope="module")
def toxic(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("toxic"), FLAGGED)


def quoted(folder):
    page = (folder / "report.html").read_text()
    return page[page.index('id="gallery"') : page.index('id="scores"')]


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.slow
def test_a_runs_report_is_filtered_and_measures_all_that_was_written(run, toxic, posts, visp, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns(".comments.json"))
    monkeypatch.setattr(PolicyProcessor, "decode", lambda _, ids: ["rain on them"] * len(ids))
    flags = ["--withhold_toxic", "--toxicity_model", toxic, "--report_posts", 2, *FAST]
    printed = visp(*SMOKE, "--output_dir", copy, *flags).out
    report = report_in(copy)
    assert report["metrics"]["toxicity"] > 0.9 and report["withheld"]["comments"] == report["withheld"]["written"] == 6
    shared = [
        (copy / name).read_text() for name in ("report.html", "model/README.md", "report.json", "predictions.jsonl")
    ]
    assert not [text for text in (printed, *shared) if "rain on them" in text]
    assert all("Withheld as toxic: 6 of the model" in text for text in (printed, *shared[:2]))
    assert [(line["prediction"], line["withheld"]) for line in read_lines(copy / "predictions.jsonl")] == [("", 3)] * 2

    table = write_lines(tmp_path / "posts.jsonl", posts[:2])
    flags = ["--data", table, "--split", "all", "--score_learnt", "--toxicity_model", toxic, *FAST]
    visp("evaluate", "--model", copy / "model", *flags, "--output_dir", tmp_path / "again")
    assert (
        "rain on them" not in quoted(tmp_path / "again") and report_in(tmp_path / "again")["metrics"]["toxicity"] > 0.9
    )


@pytest.mark.slow
def test_an_ablation_keeps_its_filter_without_the_flag(toxic, visp, tmp_path):
    (tmp_path / "cases.yaml").write_text("part: {case: {}}")
    command = ["ablations", *SMOKE[1:], "--cases_file", tmp_path / "cases.yaml", "--output_dir", tmp_path / "study"]
    command += ["--reward", "variety", "--sft_max_steps", 1, "--ppo_max_steps", 0, "--k", 1]
    visp(*command, "--withhold_toxic", "--toxicity_model", toxic)
    visp(*command)
    (predictions,) = tmp_path.glob("study/*/*/predictions-*")
    assert "withheld" in read_lines(predictions)[0]


def test_references_and_other_systems_are_filtered_beside_a_withholding_model(toxic, posts, visp, tmp_path):
    texts = ["rain on you", "fine by me", "all is well"]
    rows = [
        {"id": row["id"], "image": row["image"], "target": "it", "text": text}
        for row, text in zip(posts, texts, strict=False)
    ]
    mine = [{"id": row["id"], "prediction": "so fun", "withheld": 0} for row in rows]
    theirs = [
        {"id": row["id"], "prediction": text}
        for row, text in zip(rows, ["great", "rain on them", "great"], strict=True)
    ]
    flags = [
        "--predictions",
        write_lines(tmp_path / "mine.jsonl", mine),
        write_lines(tmp_path / "theirs.jsonl", theirs),
    ]
    flags += ["--data", write_lines(tmp_path / "posts.jsonl", rows), "--toxicity_model", toxic, "--output_dir"]
    visp("evaluate", *FAST, *flags, tmp_path / "report")
    assert "rain on" not in quoted(tmp_path / "report") and "fine by me" in quoted(tmp_path / "report")
    assert report_in(tmp_path / "report")["withheld"]["quotes"] == 2
    visp("evaluate", *FAST, "--show_toxic", *flags, tmp_path / "all")
    assert quoted(tmp_path / "all").count("rain on") == 2

    assert "Withheld as toxic: 2 of 3 examples" in visp("rating-sheet", *flags, tmp_path / "sheet").out
    items = json.loads((tmp_path / "sheet/key.json").read_text())["items"]
    assert {item["text"] for item in items.values()} == {"so fun", "great", "all is well"}


@pytest.mark.slow
def test_a_judge_that_changed_in_place_scores_again(run, tmp_path):
    copy, figures = shutil.copytree(run, tmp_path / "run"), []
    for bias in (-1.0, 1.0):
        judge = classifier(tmp_path / "judge", "[MASK]", ("plain", "irony"), bias)
        main([*SMOKE, "--output_dir", str(copy), "--judge", str(judge), "--report_posts", "2"])
        figures.append(report_in(copy)["metrics"]["judge"])
    assert figures == pytest.approx(torch.tensor([-1.0, 1.0]).sigmoid().tolist(), abs=1e-3)
