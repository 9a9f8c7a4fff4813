"""The table of tasks, and a third task from training to its report."""

import json
from typing import ClassVar

import pytest
from smoke_runs import FAST_METRICS, SMOKE, report_in

from visp_trl import UserError, load_settings
from visp_trl.data.demo import demo_folder
from visp_trl.data.task import LOWER, TASKS, Metric, Task, Term, choose_task, load_task
from visp_trl.pipeline.task import with_task
from visp_trl.policies.loading import load_processor


class Titles(Task):
    name = "titles"
    default_rewards = ("variety",)
    terms: ClassVar = {"letters": Term("Letters in a title", "Characters, on average.", LOWER)}
    card_title = "Titles for screens"

    def prompt(self, row):
        return f"Give a title to {row['target']}."

    def metrics(self, rows, rewards):
        return {"letters": Metric(lambda titles: [len(title) for title in titles], "mean length")}

    def baselines(self, rows, training):
        return {"untitled": ["Untitled"] * len(rows)}


@pytest.fixture
def titles(monkeypatch):
    monkeypatch.setitem(TASKS, "titles", f"{__name__}:Titles")
    yield
    load_task.cache_clear()


def test_each_task_has_its_key_as_its_name():
    assert [load_task(name).name for name in TASKS] == list(TASKS)


def test_a_name_overrules_the_prompt():
    assert choose_task("custom", "Be sarcastic.").name == "custom"
    assert choose_task("sarcasm", "Describe it.").name == "sarcasm"
    with pytest.raises(UserError, match=r"no task `sarcsam`.*sarcasm, custom"):
        choose_task("sarcsam", None)


@pytest.mark.slow
def test_a_task_with_no_prompt_asks_for_one(refused, tmp_path):
    assert "--prompt_template" in refused(*SMOKE, "--task", "custom", "--ppo_max_steps", 0, "--output_dir", tmp_path)


def test_a_tasks_template_and_table_are_defaults(titles, monkeypatch):
    monkeypatch.setattr(Titles, "default_template", "Name this {Target}.")
    monkeypatch.setattr(Titles, "default_data", "screens.csv")
    settings, _ = with_task(load_settings("smoke", task="titles"))
    assert (settings.prompt_template, settings.data) == ("Name this {target}.", "screens.csv")
    settings, _ = with_task(load_settings("smoke", task="titles", prompt_template="Say it.", data="mine.csv"))
    assert (settings.prompt_template, settings.data) == ("Say it.", "mine.csv")


@pytest.mark.slow
def test_a_third_task_trains_generates_and_is_evaluated(titles, visp, refused, posts, tmp_path):
    run, model = tmp_path / "run", tmp_path / "run/model"
    brief = ["--sft_max_steps", 1, "--ppo_max_steps", 1, "--max_new_tokens", 4, "--report_posts", 4]
    visp(*SMOKE, "--task", "titles", *brief, "--output_dir", run)
    assert load_processor(model).prompt({"target": "rain", "ocr": "Sat"}) == "Give a title to rain. OCR text: Sat"
    assert json.loads((run / "run.json").read_text())["settings"]["reward"] == ["variety"]
    card = (model / "README.md").read_text()
    assert "# Titles for screens" in card and "sarcas" not in card.lower().replace("sarcasmgenerator", "")

    assert visp("generate", "--model", model, "--image", posts[0]["image"], "--target", "rain", "--ocr", "Sat").out
    scored = ["--data", demo_folder() / "posts.jsonl", "--report_posts", 4, *FAST_METRICS]
    visp("evaluate", "--model", model, *scored, "--output_dir", tmp_path / "scored")
    for folder in (run, tmp_path / "scored"):
        report = report_in(folder)
        assert (report["task_name"], report["sarcasm"]) == ("titles", False)
        assert "letters" in report["metrics"] and "untitled" in report["floors"] and "dip" not in report["missing"]
        assert "Letters in a title" in (folder / "report.html").read_text()
    assert "keeps its task" in refused(
        *SMOKE, "--sft_model", model, "--task", "sarcasm", "--output_dir", tmp_path / "b"
    )
