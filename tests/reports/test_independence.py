"""A report's measures are independent of the rewards, and making one loses no work."""

import json
import shutil

import pytest
import torch
from files import write_lines
from safetensors.torch import load_file
from smoke_runs import SMOKE
from transformers import AutoModelForSequenceClassification

from visp_trl import SarcasmGenerator, UserError, load_posts, load_rewards, load_settings, open_run, train_ppo
from visp_trl.data.demo import demo_folder
from visp_trl.data.leaks.provenance import Provenance
from visp_trl.models.pretrained import load_tokenizer, locate
from visp_trl.reports import predictions
from visp_trl.reports.independence import check_judge, dependent_metrics
from visp_trl.reports.report import Report
from visp_trl.reports.summary import summary
from visp_trl.settings.schema import ReportSettings

FAST = ["--skip_metrics", "meteor", "sent_bert", "incongruity", "toxicity"]


def classifier(folder, label, dtype=torch.float32):
    model = AutoModelForSequenceClassification.from_pretrained(locate("tiny:bert"), id2label={0: "plain", 1: label})
    model.to(dtype).save_pretrained(folder)
    load_tokenizer("tiny:bert").save_pretrained(folder)
    return folder


@pytest.fixture
def scored(posts, tmp_path):
    rows = [row | {"split": "test", "prediction": "oh great"} for row in posts[:3]]
    return write_lines(tmp_path / "scored.jsonl", rows)


@pytest.mark.slow
def test_the_judge_is_checked_against_a_training_reward_that_is_not_the_ranker(visp, refused, tmp_path):
    reward, other = classifier(tmp_path / "reward", "irony"), classifier(tmp_path / "other", "irony")
    flags = ["--reward", reward, "--ranker", "variety", "--sft_max_steps", 0, "--ppo_max_steps", 1]
    visp(*SMOKE, *flags, "--output_dir", tmp_path / "run")
    model = shutil.copytree(tmp_path / "run/model", tmp_path / "elsewhere/model")
    renamed = reward.rename(tmp_path / "judge")
    command = ["evaluate", "--model", model, "--data", demo_folder() / "posts.jsonl", "--output_dir", tmp_path / "out"]
    assert "trained against, so it would not be independent" in refused(*command, *FAST, "--judge", renamed)
    check_judge(str(other), [], Provenance.read(model).reward_models)
    again = ["--sft_model", model, "--reward", "variety", "--judge", renamed, "--output_dir", tmp_path / "again"]
    assert "would not be independent" in refused(*SMOKE, *again)


def test_a_metric_is_dependent_if_its_model_is_a_reward_under_any_name(tmp_path):
    toxic, other = classifier(tmp_path / "toxic", "toxic"), classifier(tmp_path / "other", "toxic")
    models = {"sentence_model": "tiny:bert", "incongruity_model": "tiny:siglip"}

    def dependent(specs, toxicity):
        settings = ReportSettings(**models, toxicity_model=str(toxicity))
        return set(dependent_metrics(settings, load_rewards(specs).provenance().reward_models, None))

    copy = shutil.copytree(toxic, tmp_path / "copy")
    assert dependent([f"toxicity:{toxic}"], copy) == {"toxicity"}
    specs = [f"toxicity:{toxic}", "relevance:tiny:bert", "image_relevance:tiny:siglip"]
    assert dependent(specs, other) == {"sent_bert", "target_relevance", "incongruity"}


def test_the_rewards_dip_stays_out_of_the_summary_and_the_card(run):
    report = json.loads((run / "report.json").read_text())
    assert list(report["not_independent"]) == ["dip"] and "dip" in report["metrics"]
    assert "dip" not in summary(Report.model_validate(report)).splitlines()[0]
    assert "dip" in summary(Report.model_validate(report | {"not_independent": {}})).splitlines()[0]
    (header,) = [line for line in (run / "model/README.md").read_text().splitlines() if line.startswith("| system")]
    assert "cider" in header and "dip" not in header


@pytest.mark.slow
def test_scoring_a_run_again_writes_no_comment_twice(visp, run, tmp_path, monkeypatch):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "report.json").unlink()
    for owner, name in ((SarcasmGenerator, "batch"), (predictions, "single_samples")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("it wrote again"))
    visp(*SMOKE, "--output_dir", copy)
    ours, theirs = (json.loads((folder / "report.json").read_text()) for folder in (copy, run))
    assert ours["systems"] == theirs["systems"] and ours["posts"] == len(
        load_posts(demo_folder() / "posts.jsonl")["test"]
    )


def test_no_command_writes_over_its_input(refused, run, scored, tmp_path):
    def kept(name, *command):
        shutil.copy(scored, tmp_path / name)
        assert "is an input" in refused(*command)
        assert (tmp_path / name).read_bytes() == scored.read_bytes()

    here = ["--output_dir", tmp_path]
    data = ["--data", tmp_path / "predictions.jsonl"]
    kept("predictions.jsonl", "evaluate", "--model", run / "model", *data, *here, "--overwrite")
    kept("report.json", "evaluate", "--predictions", tmp_path / "report.json", "--data", scored, *here, "--overwrite")
    kept("key.json", "rating-sheet", "--predictions", scored, "--data", tmp_path / "key.json", *here)
    kept("ratings.json", "import-ratings", tmp_path, tmp_path / "ratings.json")


def test_outputs_are_checked_before_a_model_loads(refused, scored):
    for command in (["evaluate", "--model", "absent"], ["train-judge", "--model", "absent"]):
        assert "Cannot write" in refused(*command, "--data", scored, "--output_dir", scored / "out")


def test_a_killed_evaluation_runs_again_and_a_finished_one_is_kept(visp, refused, scored, tmp_path, monkeypatch):
    class Killed(BaseException):
        pass

    def kill(*_):
        raise Killed

    command = ["evaluate", "--predictions", scored, "--data", scored, *FAST, "--output_dir", tmp_path / "out"]
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Report, "save", kill)
        visp(*command)
    assert (tmp_path / "out/report.html").exists()
    visp(*command)
    assert "--overwrite" in refused(*command)


def test_a_judge_trains_in_fp32_whatever_its_base_was_published_in(visp, tmp_path):
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}_text.txt").write_text("oh great rain\nit is wet\n")
        (tmp_path / f"{split}_labels.txt").write_text("1\n0\n")
    flags = ["--model", classifier(tmp_path / "base", "irony", torch.bfloat16), "--num_train_epochs", 1, "--use_cpu"]
    visp("train-judge", "--data", tmp_path, *flags, "--mixed_precision", "no", "--output_dir", tmp_path / "judge")
    assert {weight.dtype for weight in load_file(tmp_path / "judge/model.safetensors").values()} == {torch.float32}


@pytest.mark.slow
def test_a_recipes_own_reward_is_recorded_and_cannot_be_the_judge(tmp_path):
    judge = str(classifier(tmp_path / "judge", "irony"))
    flags = {"reward": "variety", "sft_max_steps": 0, "ppo_max_steps": 1, "threads": 1}
    settings = load_settings("smoke", judge=judge, output_dir=tmp_path / "judged", **flags)
    with open_run(settings) as run, pytest.raises(UserError, match="would not be independent"):
        train_ppo(run, rewards=[judge])
    with open_run(load_settings("smoke", output_dir=tmp_path / "run", **flags)) as run:
        train_ppo(run, rewards=[mix := load_rewards([judge])])
    assert Provenance.read(tmp_path / "run/ppo").reward_models == mix.provenance().reward_models != frozenset()
