"""Each metric against values worked out by hand, or by its reference implementation."""

import math
import shutil

import evaluate
import numpy as np
import pytest
import torch
from files import read_lines
from pycocoevalcap.bleu.bleu import Bleu
from pytest import approx
from smoke_runs import FAST_METRICS
from transformers import AutoModel, AutoModelForSequenceClassification

from visp_trl import SarcasmMetrics, UserError
from visp_trl.cli import main
from visp_trl.data.demo import demo_folder
from visp_trl.data.task import load_task
from visp_trl.data.text import words
from visp_trl.evaluation import metric
from visp_trl.evaluation.baselines import trivial_baselines
from visp_trl.evaluation.cheating import CopyScorer
from visp_trl.evaluation.diversity import variety
from visp_trl.evaluation.meteor import MeteorScorer
from visp_trl.evaluation.overlap import overlap_metrics
from visp_trl.evaluation.scorers import Scorers
from visp_trl.evaluation.statistics import interval, mean, resample_counts
from visp_trl.models.tiny import tiny_model
from visp_trl.settings.schema import ReportSettings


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


def test_overlap_by_hand():
    values = {
        name: metric.value()
        for name, metric in overlap_metrics(["The cat, the mat!"], ["the cat sat on a mat"]).items()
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
    measures = overlap_metrics(texts, references)
    assert [measures[f"bleu{n}"].value() / 100 for n in range(1, 5)] == approx(
        Bleu().compute_score(*layout, verbose=0)[0]
    )
    assert overlap_metrics(references, references)["cider"].value() == approx(1000)
    assert overlap_metrics([""] * 30, references)["bleu4"].value() == 0


@pytest.mark.slow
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
        name: metric.value()
        for name, metric in CopyScorer(rows, training)(["one two three four delayed train"]).items()
    }
    assert values == approx(
        {"target_words": 0.5, "prompt_copying": 2 / 6, "words": 6, "training_copying": 1 / 3, "training_duplicates": 0}
    )
    assert trivial_baselines(rows, training, load_task())["nearest"] == ["other"]
    assert "nearest" not in trivial_baselines(rows, [], load_task())


def test_the_evaluate_module_loads_offline(run, posts):
    options = {
        "predictions": ["The cat, the mat!"],
        "references": ["the cat sat on a mat"],
        "skip_metrics": FAST_METRICS[1:],
    }
    values = evaluate.load(metric.__file__).compute(**options)
    assert values["rouge1"] == approx(60) and "target_words" not in values and "dip" in values["missing"]
    more = {"targets": ["cat"], "images": [posts[0]["image"]], "detector": str(run / "reward")}
    values = SarcasmMetrics().compute(**options, **more)
    assert values["target_words"] == 1 and 0 < values["dip"] < 1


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
