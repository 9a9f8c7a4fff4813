import json
import math
import re
import shutil

import evaluate
import numpy as np
import pytest
import torch
from helpers import SMOKE, read_lines, write_lines
from pycocoevalcap.bleu.bleu import Bleu
from pytest import approx
from transformers import AutoModel, AutoModelForSequenceClassification

from visp_trl import SarcasmMetrics, UserError, load_posts, load_rewards
from visp_trl.cli import main
from visp_trl.data.demo import demo_folder
from visp_trl.data.text import judge_spelling, words
from visp_trl.evaluation import metric
from visp_trl.evaluation.baselines import floor_comments
from visp_trl.evaluation.cheating import CopyScorer, variety, warnings_for
from visp_trl.evaluation.meteor import MeteorScorer
from visp_trl.evaluation.overlap import overlap_measures
from visp_trl.evaluation.scorers import Scorers
from visp_trl.evaluation.statistics import interval, mean, resample_counts
from visp_trl.models.tiny import tiny_model
from visp_trl.reports.prediction_files import read_predictions
from visp_trl.settings.schema import ReportSettings

FAST = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "toxicity"]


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


def predictions(path, rows, write):
    return write_lines(path, [{"id": row["id"], "prediction": write(row)} for row in reversed(rows)])


def test_overlap_by_hand():
    values = {
        name: one.value() for name, one in overlap_measures(["The cat, the mat!"], ["the cat sat on a mat"]).items()
    }
    assert values["bleu1"] == approx(100 * math.exp(1 - 6 / 4) * 3 / 4)
    assert values["bleu2"] == approx(100 * math.exp(1 - 6 / 4) * math.sqrt(3 / 4 * 1 / 3))
    assert (values["rouge1"], values["rouge2"], values["rougeL"]) == approx((60, 25, 60))
    assert values["rougeL_coco"] == approx(100 * 2.44 * 0.75 * 0.5 / (0.5 + 1.44 * 0.75))


def test_bleu_equals_pycocoevalcaps_and_cider_is_1000_for_copies(posts):
    references = [row["text"] for row in posts[:30]]
    texts = [
        " ".join(text.split()[1:] + other.split()[:2])
        for text, other in zip(references, reversed(references), strict=True)
    ]
    layout = [{index: [" ".join(words(text))] for index, text in enumerate(side)} for side in (references, texts)]
    measures = overlap_measures(texts, references)
    assert [measures[f"bleu{n}"].value() / 100 for n in range(1, 5)] == approx(
        Bleu().compute_score(*layout, verbose=0)[0]
    )
    assert overlap_measures(references, references)["cider"].value() == approx(1000)
    assert overlap_measures([""] * 30, references)["bleu4"].value() == 0


@pytest.mark.skipif(not shutil.which("java"), reason="METEOR needs Java")
def test_meteor_credits_stems_and_whole_words_of_any_script_where_decimals_have_commas(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE -Duser.language.format=de")
    scorer = MeteorScorer(["the dogs run home"] * 3 + ["दिल", "天气真好🙄"])
    texts = ["the dogs run home", "the dog runs home", "quite else", "दाल", "天气真好🙄"]
    copy, stems, other, hindi, chinese = (scorer(texts)["meteor"].value([index]) for index in range(5))
    assert copy == chinese == 100 > stems > 30 > other and hindi == 0
    scorer.process.kill()
    with pytest.raises(UserError, match="Java stopped"):
        scorer(texts)


def test_a_java_that_cannot_run_is_found_before_scoring(monkeypatch, tmp_path):
    (tmp_path / "java").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="Java stopped"):
        MeteorScorer(["text"])


def test_the_interval_matches_the_normal_one_and_pairing_narrows_it():
    values, counts = np.random.default_rng(0).normal(size=400), resample_counts(400, 0)
    margin = 1.96 * values.std() / 20
    assert interval(mean(values).resampled(counts)) == approx(
        [values.mean() - margin, values.mean() + margin], abs=0.015
    )
    assert interval(mean(values + 0.01).resampled(counts) - mean(values).resampled(counts)) == approx([0.01, 0.01])


def test_variety_copying_and_floors_by_hand():
    assert variety(["a b c", "A b c d", "e"]) == {"distinct_1": 5 / 8, "distinct_2": 3 / 5, "commonest_opening": 2 / 3}
    training = [{"target": "bus", "text": "one two three four"}, {"target": "late train", "text": "other"}]
    rows = [{"target": "slow train", "ocr": "delayed"}]
    values = {
        name: one.value() for name, one in CopyScorer(rows, training)(["one two three four delayed train"]).items()
    }
    assert values == approx(
        {"target_words": 0.5, "prompt_copying": 2 / 6, "words": 6, "training_copying": 1 / 3, "training_duplicates": 0}
    )
    assert floor_comments(rows, training)["nearest"] == ["other"]
    assert "nearest" not in floor_comments(rows, [])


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
    assert warnings_for(references | {"dip": 0.95, "judge": 0.75}, references, 200) == []
    assert warnings_for(references | {"dip": 0.82, "judge": 0.69}, references, 200) == []
    assert "reward hacking" in warnings_for(references | {"dip": 0.95, "judge": 0.3}, references, 200)[0]


def test_the_report_exposes_a_template_and_keeps_users_text_as_text(visp, unseen, run, judge, tmp_path):
    rows = [{key: row[key] for key in ("id", "image", "target", "text", "source")} for row in unseen]
    rows[0] |= {"target": "<b>bold</b>", "source": "<i>"}
    files = [
        predictions(tmp_path / "<u>honest.jsonl", rows, lambda row: f"{row['text']} <script>alert(1)</script>"),
        predictions(tmp_path / "template.jsonl", rows, lambda row: f"i just love {row['target']}"),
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


def test_the_report_exposes_a_hacker_that_searched_dip_for_its_favourite_words(visp, posts, unseen, judge, tmp_path):
    visp("train-dip", *SMOKE[1:], "--dip_max_steps", 100, "--dip_learning_rate", 3e-3, "--output_dir", tmp_path / "dip")
    rows = [row | {"split": "test"} for row in unseen[:12]]
    reward = load_rewards([str(tmp_path / "dip")]).rewards[0].function
    vocabulary = sorted({word for row in posts for word in words(row["text"])})[::4]
    phrases = [f"{word} {word} {word}" for word in vocabulary]

    def hack(row):
        return phrases[np.argmax(reward.score(phrases, [row["image"]] * len(phrases)))]

    flags = ["--judge", judge, "--detector", tmp_path / "dip", "--data", write_lines(tmp_path / "d.jsonl", rows), *FAST]
    visp(
        "evaluate", "--predictions", predictions(tmp_path / "hack.jsonl", rows, hack), *flags, "--output_dir", tmp_path
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["metrics"]["dip"] > report["references"]["dip"]
    assert any("reward hacking" in warning for warning in report["warnings"]["hack"])


def test_a_leak_is_named_and_scored_apart(visp, posts, tmp_path):
    rows = [row | {"split": "test"} for row in posts[:5]]
    training = [row | {"id": f"copy-{row['id']}", "text": row["text"].upper(), "split": "train"} for row in rows[:2]]
    path = predictions(tmp_path / "p.jsonl", rows, lambda row: row["text"] if row in rows[:2] else "zzz")
    data = write_lines(tmp_path / "d.jsonl", rows + training)
    printed = visp("evaluate", "--predictions", path, "--data", data, "--output_dir", tmp_path, *FAST).out
    assert "2 of the references are also training posts" in printed
    subsets = json.loads((tmp_path / "report.json").read_text())["subsets"]
    scores = [subsets[f"reference is {kind}"]["systems"]["p"]["bleu1"] for kind in ("in training", "new")]
    assert scores == approx([100, 0], abs=1e-3)


def test_the_evaluate_module_loads_offline(run, posts):
    options = {"predictions": ["The cat, the mat!"], "references": ["the cat sat on a mat"], "skip_metrics": FAST[1:]}
    values = evaluate.load(metric.__file__).compute(**options)
    assert values["rouge1"] == approx(60) and "target_words" not in values and "dip" in values["missing"]
    more = {"targets": ["cat"], "images": [posts[0]["image"]], "detector": str(run / "reward")}
    values = SarcasmMetrics().compute(**options, **more)
    assert values["target_words"] == 1 and 0 < values["dip"] < 1


def test_evaluating_a_saved_model_repeats_the_runs_report(visp, refused, run, tmp_path):
    flags = ["evaluate", "--model", run / "model", "--data", demo_folder() / "posts.jsonl", "--mixed_precision", "no"]
    printed = visp(*flags, "--skip_metrics", "meteor", "sent_bert", "--output_dir", tmp_path).out
    ours, theirs = (json.loads((folder / "report.json").read_text()) for folder in (tmp_path, run))
    assert ours["metrics"] == approx(theirs["metrics"], abs=1e-5)
    assert "Missing, incongruity" in printed and "--incongruity_model" in printed and "visp train-judge" in printed
    assert "--overwrite" in refused(*flags, "--output_dir", tmp_path)


def test_mismatched_ids_are_named(refused, posts, tmp_path):
    rows = [row | {"split": "test"} for row in posts[:3]]
    path = predictions(tmp_path / "p.jsonl", [rows[0], rows[0], rows[1], {"id": "stray"}], lambda row: "x")
    command = ["evaluate", "--predictions", path, "--data", write_lines(tmp_path / "d.jsonl", rows)]
    message = refused(*command, "--output_dir", tmp_path, *FAST)
    assert (
        f"missing: {rows[2]['id']}" in message
        and "scored posts: stray" in message
        and f"repeated: {rows[0]['id']}" in message
    )


def test_the_judge_cannot_also_be_the_reward(refused, judge, tmp_path):
    copy = shutil.copytree(judge, tmp_path / "copy")
    assert "would not be independent" in refused(
        *SMOKE, "--reward", copy, "--judge", judge, "--output_dir", tmp_path / "run"
    )


def test_predictions_are_texts_and_match_whole_numbers_however_they_are_written(tmp_path):
    rows, path = [{"id": "101"}, {"id": "102.0"}], tmp_path / "p.csv"
    path.write_text("id,prediction\n102,so\u00a0fun\n101.0,\n7,left out\n", encoding="utf-8")
    assert read_predictions(path, rows, left_out=["7", "8"]) == ["", "so fun"]
    lists = [{"id": 101, "prediction": ["Great day."]}, {"id": 102, "prediction": {"generated_text": "Nice."}}]
    with pytest.raises(UserError, match=r"line 1: `prediction` must be text.*\n.*line 2: `prediction` must be text"):
        read_predictions(write_lines(tmp_path / "p.jsonl", lists), rows)


def test_the_evaluate_module_runs_on_the_chosen_device(monkeypatch):
    monkeypatch.setattr(metric, "default_device", lambda: torch.device("meta"))
    options = {"predictions": ["great day"], "references": ["great day"], "sentence_model": "tiny:bert"}
    options |= {"skip_metrics": ["meteor", "toxicity"]}
    assert SarcasmMetrics().compute(**options, device="cpu")["sent_bert"] == approx(100)
    with pytest.raises(UserError, match="`cuda:99` cannot be used"):
        SarcasmMetrics().compute(**options, device="cuda:99")


def test_scorers_stored_in_bf16_run_in_fp32(posts, judge, tmp_path):
    sources = {"judge": judge, "sentence_model": tiny_model("bert"), "incongruity_model": tiny_model("siglip")}

    def scores(stored):
        """Both copies hold the same rounded weights."""
        folders = {name: str(shutil.copytree(source, tmp_path / f"{name}{stored}")) for name, source in sources.items()}
        for name, folder in folders.items():
            loader = AutoModelForSequenceClassification if name == "judge" else AutoModel
            loader.from_pretrained(sources[name], dtype=torch.bfloat16).to(stored).save_pretrained(folder)
        settings = ReportSettings(skip_metrics=["meteor", "toxicity"], **folders)
        measures = Scorers(posts[:2], [], settings, None, torch.device("cpu"), "no")(["great day", "so much fun"])
        return [measures[name].value() for name in ("judge", "sent_bert", "incongruity")]

    assert scores(torch.bfloat16) == approx(scores(torch.float32), rel=1e-6)
