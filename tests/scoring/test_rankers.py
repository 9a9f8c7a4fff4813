"""A ranker sees only what a user has at inference."""

from dataclasses import replace

import pytest
import torch
from files import read_lines, write_lines
from smoke_runs import SMOKE
from tiny_models import tiny_policy

from visp_trl import UserError, load_rewards
from visp_trl.pipeline.rewards import choose_ranker
from visp_trl.scoring.inference import as_at_inference, usable_ranker
from visp_trl.scoring.loading import load_existing
from visp_trl.scoring.ranker import IncompleteRanker, load_ranker, save_ranker
from visp_trl.scoring.specs import parse_specs
from visp_trl.storage import read_json, write_json

CPU = torch.device("cpu")
JUDGE = {"url": "http://127.0.0.1:9/v1"}


@pytest.fixture(scope="module")
def asking():
    return replace(tiny_policy()[1], prompt_template="{question} {ocr}")


@pytest.fixture
def rows(posts):
    return [post | {"question": "How many?", "answer": "3", "caption": "three cats"} for post in posts[:3]]


def plugin(folder, parameters, cells, name="mine"):
    (folder / f"{name}.py").write_text(
        "KEY = 'answer'\n"
        "def helper(answer=None, **_):\n    return answer\n"
        "def first(columns):\n    return columns['answer'][0]\n"
        f"def reward(completions, {parameters}):\n    return [len(str({cells})) for _ in completions]\n"
    )
    return str(folder / f"{name}.py")


def test_only_the_picture_and_the_prompts_columns_are_shown(asking, rows):
    assert list(as_at_inference(rows, asking)[0]) == ["image", "question", "ocr"]
    papers = replace(asking, prompt_template=None, controls=["length"])
    assert list(as_at_inference(rows, papers)[0]) == ["image", "target", "ocr", "asked_length"]


@pytest.mark.parametrize(
    ("parameters", "cells", "column"),
    [
        ("answer, **_", "answer", "answer"),
        ("text=None, **_", "text", "text"),
        ("target, **_", "target", "target"),
        ("**kwargs", "kwargs['id']", "id"),
        ("**kwargs", "kwargs.get('caption')", "caption"),
        ("**kwargs", "'<answer>' in completions[0] and kwargs['answer']", "answer"),
        ("**kwargs", "kwargs.get('ANSWER'.lower())", "answer"),
        ("**kwargs", "helper(**kwargs)", "answer"),
        ("**kwargs", "{str(name): cells for name, cells in kwargs.items()}['answer']", "answer"),
        ("**kwargs", "'<answer>' in completions[0] and helper(**kwargs)", "answer"),
        ("**kwargs", "'<answer>' in completions[0] and first(kwargs)", "answer"),
        ("**kwargs", "'<answer>' in completions[0] and kwargs[KEY]", "answer"),
        ("question, ocr, images, limit=3, **_", "question", None),
        ("**kwargs", "kwargs.get('QUESTION'.lower()) + [kwargs.get('prize')]", None),
    ],
)
def test_a_plugin_that_reads_another_column_does_not_rank(asking, rows, tmp_path, parameters, cells, column):
    mix = load_rewards([plugin(tmp_path, parameters, cells)])
    assert len(usable_ranker(mix, asking, rows, is_named=False).rewards) == (column is None)
    if column:
        with pytest.raises(UserError, match=f"`mine` cannot rank completions: it reads `{column}`"):
            usable_ranker(mix, asking, rows, is_named=True)


def test_a_run_keeps_the_rewards_that_can_rank_with_their_options(asking, rows, tmp_path):
    given = plugin(tmp_path, "answer, **_", "answer")
    specs = ["coverage", "dip", "coverage=2", "relevance:tiny:bert", "llm_judge:m", given, "sentiment_incongruity"]
    options = {"coverage": {"column": "answer"}, "coverage_3": {"column": "question"}, "mine": {"answer": "fixed"}}
    options["llm_judge"] = JUDGE | {"rubric": "Is {comment} {answer}?"}
    parsed = parse_specs(specs, options)
    ranker = choose_ranker(parsed, load_existing(parsed, CPU, "no"), asking, rows, is_named=False)
    assert [spec.text for spec in ranker] == ["dip", "coverage=2", given, "sentiment_incongruity"]
    assert [spec.options for spec in ranker] == [{}, {"column": "question"}, {"answer": "fixed"}, {}]


def test_a_ranker_of_format_1_that_needs_more_asks_for_nothing(asking, tmp_path):
    spec = plugin(tmp_path, "answer, **_", "answer")
    options = {"coverage": {"column": "answer"}, "llm_judge": JUDGE | {"rubric": "Is it {answer}?"}}
    save_ranker(load_rewards([spec, "coverage", "llm_judge:m", "variety"], options=options), tmp_path)
    with pytest.raises(IncompleteRanker, match="--reward mine"):
        load_ranker(tmp_path, [], CPU, "no", processor=asking)
    write_json(
        tmp_path / "ranker.json", {"format_version": 1, "rewards": read_json(tmp_path / "ranker.json")["rewards"]}
    )
    for specs in ([], [spec]):
        assert [reward.name for reward in load_ranker(tmp_path, specs, CPU, "no", processor=asking).rewards] == [
            "variety"
        ]
    with pytest.raises(UserError, match="`coverage` cannot rank completions: it reads `target`"):
        load_ranker(tmp_path, ["coverage"], CPU, "no", processor=asking)


@pytest.mark.slow
def test_a_run_on_an_answer_key_predicts_what_generate_writes_with_no_flag(visp, refused, posts, tmp_path):
    (tmp_path / "key.py").write_text(
        "def reward(completions, **kwargs):\n"
        "    return [-abs(len(text) - int(answer)) for text, answer in zip(completions, kwargs.get('answer'))]\n"
    )
    splits = ["train"] * 4 + ["test"] * 3
    rows = [{"image": post["image"], "answer": "12", "split": to} for post, to in zip(posts, splits, strict=False)]
    data, run, key = write_lines(tmp_path / "posts.jsonl", rows), tmp_path / "run", tmp_path / "key.py"
    train = [*SMOKE, "--data", data, "--prompt_template", "Count.", "--reward", key, "--ppo_max_steps", 1, "--seed", 3]
    assert "`key` cannot rank completions: it reads `answer`" in refused(*train, "--output_dir", run, "--ranker", key)
    visp(*train, "--output_dir", run)
    assert read_json(run / "model/ranker.json")["rewards"] == []

    def generated(name):
        flags = ["--data", data, "--split", "test", "--seed", 3, "--mixed_precision", "no", "--output", tmp_path / name]
        visp("generate", "--model", run / "model", *flags)
        return [line["prediction"] for line in read_lines(tmp_path / name)]

    predictions = [line["prediction"] for line in read_lines(run / "predictions.jsonl")]
    assert generated("new.jsonl") == predictions
    write_json(
        run / "model/ranker.json", {"format_version": 1, "rewards": [{"name": "key", "kind": "plugin", "weight": 1}]}
    )
    assert generated("old.jsonl") == predictions
