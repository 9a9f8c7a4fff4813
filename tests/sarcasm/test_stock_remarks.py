"""Stock endings are counted, and the random remark keeps a system's subjects."""

import json

from files import ROOT, write_lines

from visp_trl.data.rows import OTHER_TEXTS
from visp_trl.sarcasm import synthetic
from visp_trl.sarcasm.task import Sarcasm


def test_a_stock_ending_is_four_words_that_end_three_training_comments():
    thrice = [f"{subject}, what a lovely day." for subject in ("Rain", "Fog", "Hail")]
    training = [{"text": thrice[0], OTHER_TEXTS: thrice[1:]}, *[{"text": "Snow, just what I needed"}] * 2]
    metric = Sarcasm().copying_metrics([*training, *[{"text": "So fun."}] * 3, {}])["stock_endings"]
    comments = ["Mud: WHAT a lovely day!", "Such a lovely day", "Ice, just what I needed", "So fun.", ""]
    assert metric.score(comments) == [1, 0, 0, 0, 0]
    assert Sarcasm().copying_metrics([{"image": "photo.jpg"}]) == {}


def test_the_jokes_in_a_models_prompts_count_as_copied(monkeypatch):
    monkeypatch.setattr(synthetic, "FOLDER", ROOT / "visp_trl/sarcasm/synthetic")
    edit = "Sure, cat, that should take a whole second."  # one bundled joke ends so
    lesson = {"caption": synthetic.read_scenes(synthetic.FOLDER / "witty.txt")[0]["description"], "text": edit}
    metrics = Sarcasm().copying_metrics([lesson, lesson])
    assert [metric.score([edit, "A bus of my very own making."]) for metric in metrics.values()] == [[1, 0], [1, 0]]
    (without,) = Sarcasm().copying_metrics([{"text": edit}] * 2).values()
    assert without.score([edit]) == [0]


def test_the_random_remark_joins_a_sheet_with_a_systems_subjects(visp, posts, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "FOLDER", ROOT / "visp_trl/sarcasm/synthetic")
    rows = [{"id": str(number), "image": row["image"]} for number, row in enumerate(posts[:3])]
    systems = {
        "witty": ["This bus has given up."] * 3,
        "stock": ["Ooh, a bus, the photo of the year, no doubt.", "A cat, lucky me", "A dog, so it is said."],
    }
    files = [
        write_lines(tmp_path / f"{name}.jsonl", [{"id": str(n), "prediction": text} for n, text in enumerate(texts)])
        for name, texts in systems.items()
    ]
    data = write_lines(tmp_path / "data.jsonl", rows)
    visp("rating-sheet", "--predictions", *files, "--data", data, "--output_dir", tmp_path)
    assert json.loads((tmp_path / "key.json").read_text())["systems"] == ["witty", "stock", "random_remark"]

    comments = Sarcasm().sheet_baselines(systems, 0)["random_remark"]
    for comment, subject in zip(comments, ["Ooh, a bus, ", "A cat, ", "A dog, "], strict=True):
        remark = comment.removeprefix(subject)
        assert remark != comment and sum(text.endswith(f", {remark}") for text in synthetic.comments("scenes")) >= 10
    assert comments != Sarcasm().sheet_baselines(systems, 1)["random_remark"]
    assert Sarcasm().sheet_baselines({"witty": systems["witty"]}, 0) == {}
