"""The irony judge is independent of the reward, and exposes completions that only please the reward."""

import json
import re
import shutil

import numpy as np
import pytest
from files import read_lines, write_lines, write_predictions
from smoke_runs import FAST_METRICS, SMOKE

from visp_trl import load_posts, load_rewards
from visp_trl.cli import main
from visp_trl.data.demo import demo_folder
from visp_trl.data.text import judge_spelling, words
from visp_trl.sarcasm.task import Sarcasm


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judge")
    rows = read_lines(demo_folder() / "labelled.jsonl")
    for split in ("train", "val", "test"):
        for name, column in (("text", "text"), ("labels", "label")):
            (folder / f"{split}_{name}.txt").write_text(
                "".join(f"{row[column]}\n" for row in rows if row["split"].startswith(split))
            )
    flags = ["--model", "tiny:bert", "--learning_rate", "3e-3", "--num_train_epochs", "12", "--mixed_precision", "no"]
    main(["train-judge", "--data", str(folder), "--output_dir", str(folder / "judge"), *flags])
    return folder / "judge"


@pytest.fixture(scope="module")
def unseen():
    """A detector is not asked about the posts that it learnt from."""
    return list(load_posts(demo_folder() / "posts.jsonl")["test"])


def test_the_judge_learns_and_never_sees_the_telltale_hashtags(judge):
    assert json.loads((judge / "judge.json").read_text())["test"]["accuracy"] > 0.7
    assert judge_spelling("So fun #NOT # sarcasm #nothing <user> it 's") == "so fun #nothing @user it's"


def test_a_reward_hacker_is_exposed_by_the_judge():
    references = {
        "dip": 0.8,
        "judge": 0.7,
        "commonest_opening": 0.02,
        "distinct_2": 0.9,
        "prompt_copying": 0.1,
        "target_words": 0.5,
    }
    hacked, sides = references | {"dip": 0.95, "judge": 0.3}, {"dip": 1, "judge": -1}
    assert Sarcasm().warnings(references | {"dip": 0.95, "judge": 0.75}, references, {"dip": 1, "judge": 1}) == []
    assert Sarcasm().warnings(references | {"dip": 0.82, "judge": 0.69}, references, sides) == []
    assert Sarcasm().warnings(hacked, references, {"dip": 1}) == []
    assert "reward hacking" in Sarcasm().warnings(hacked, references, sides)[0]


@pytest.mark.slow
def test_the_report_exposes_a_template_and_keeps_users_text_as_text(visp, unseen, run, judge, tmp_path):
    rows = [{key: row[key] for key in ("id", "image", "target", "text", "source")} for row in unseen]
    rows[0] |= {"target": "<b>bold</b>", "source": "<i>"}
    files = [
        write_predictions(tmp_path / "<u>honest.jsonl", rows, lambda row: f"{row['text']} <script>alert(1)</script>"),
        write_predictions(tmp_path / "template.jsonl", rows, lambda row: f"i just love {row['target']}"),
    ]
    flags = ["--judge", judge, "--detector", run / "reward", "--skip_metrics", "meteor"]
    flags += ["--sentence_model", "tiny:bert"]
    flags += ["--incongruity_model", "tiny:siglip", "--data", write_lines(tmp_path / "data.jsonl", rows)]
    visp("evaluate", "--predictions", *files, *flags, "--output_dir", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert not [warning for warning in report["warnings"]["<u>honest"] if "template" in warning or "floor" in warning]
    assert "like a template" in report["warnings"]["template (file)"][0]
    assert report["differences"]["template (file)"]["bleu4"]["interval"][0] > 0
    assert {"judge", "dip", "sent_bert", "incongruity"} <= report["metrics"].keys()
    assert "accurate on its own test split" in report["implementations"]["judge"]
    assert report["subsets"]["source: synthetic"]["posts"] == 19
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not [tag for tag in ("<script", "<b>bold", "<i>", "<u>", "url(", "@import") if tag in page]
    assert set(re.findall(r"(?:src|href)=.?(#|\w*:?)", page)) == {"data:", "#"}, "the page must load nothing"


@pytest.mark.slow
def test_the_report_exposes_a_hacker_that_searched_dip_for_its_favourite_words(visp, posts, unseen, judge, tmp_path):
    visp("train-dip", *SMOKE[1:], "--dip_max_steps", 100, "--dip_learning_rate", 3e-3, "--output_dir", tmp_path / "dip")
    rows = [row | {"split": "test"} for row in unseen[:12]]
    reward = load_rewards([str(tmp_path / "dip")]).rewards[0].function
    vocabulary = sorted({word for row in posts for word in words(row["text"])})[::4]
    phrases = [f"{word} {word} {word}" for word in vocabulary]

    def hack(row):
        return phrases[np.argmax(reward.score(phrases, [row["image"]] * len(phrases)))]

    flags = [
        "--judge",
        judge,
        "--detector",
        tmp_path / "dip",
        "--data",
        write_lines(tmp_path / "d.jsonl", rows),
        *FAST_METRICS,
    ]
    visp(
        "evaluate",
        "--predictions",
        write_predictions(tmp_path / "hack.jsonl", rows, hack),
        *flags,
        "--output_dir",
        tmp_path,
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["metrics"]["dip"] > report["references"]["dip"]
    assert any("reward hacking" in warning for warning in report["warnings"]["hack"])


def test_the_judge_cannot_also_be_the_reward(refused, judge, tmp_path):
    copy = shutil.copytree(judge, tmp_path / "copy")
    assert "would not be independent" in refused(
        *SMOKE, "--reward", copy, "--judge", judge, "--output_dir", tmp_path / "run"
    )
