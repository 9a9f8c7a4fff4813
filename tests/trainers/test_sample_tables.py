"""Samples are logged with their prompts and the rewards' columns, and reach each integration as a table."""

import sys
from html import unescape
from unittest.mock import Mock

import pytest
from files import read_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tiny_models import tiny_policy
from tiny_trainers import ppo_trainer
from transformers import TrainerCallback, integrations

ANSWER = "a | b\n<img src=x> ![c](d) *e*"


def train(folder, posts, callbacks=(), **config):
    def exact(completions, answer, **_):
        return [len(text) / len(right) for text, right in zip(completions, answer, strict=True)]

    rows = [row | {"answer": ANSWER, "unread": 1} for row in posts[:2]]
    policy, extra = tiny_policy(lively=True, max_new_tokens=3), {"callbacks": list(callbacks)}
    options = {"per_device_train_batch_size": 2, "k": 2, "max_steps": 1} | config
    ppo_trainer(folder, rows, exact, policy, extra, **options).train()
    return read_lines(folder / "samples.jsonl")


def test_tensorboard_gets_a_table_whose_cells_stay_text(tmp_path, posts):
    first, _ = train(tmp_path, posts, report_to=["tensorboard"])
    assert first.keys() == {"stage", "step", "id", "target", "prompt", "answer", "candidates"}
    assert first["answer"] == ANSWER and first["target"] in first["prompt"]
    (event,) = EventAccumulator(str(next(tmp_path.rglob("*tfevents*")))).Reload().Tensors("samples/text_summary")
    page = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert page.count("<tr>") == 5 and "<img" not in page and "<em>" not in page
    assert unescape(page).count(ANSWER.replace("\n", "<br>")) == 4


@pytest.mark.parametrize(
    ("library", "callback", "sent"),
    [
        ("wandb", "WandbCallback", lambda module: module.Table.call_args.kwargs["dataframe"]),
        ("trackio", "TrackioCallback", lambda module: module.Table.call_args.kwargs["dataframe"]),
        ("mlflow", "MLflowCallback", lambda module: module.log_table.call_args.args[0]),
        ("comet_ml", "CometCallback", lambda module: module.get_running_experiment().log_table.call_args.args[1]),
    ],
)
def test_the_other_integrations_get_a_line_for_each_completion(tmp_path, posts, monkeypatch, library, callback, sent):
    events = {name: event for name, event in vars(TrainerCallback).items() if name.startswith("on_")}
    silent = type(
        "Silent", (getattr(integrations, callback),), events | {"__init__": lambda _: None, "__del__": lambda _: None}
    )
    monkeypatch.setitem(sys.modules, library, module := Mock())
    lines, table = train(tmp_path, posts, [silent()]), sent(module)
    assert list(table) == ["step", "id", "target", "prompt", "answer", "completion", "reward", "reward/exact"]
    candidates = [candidate for line in lines for candidate in line["candidates"]]
    assert table[["completion", "reward"]].values.tolist() == [[each["text"], each["reward"]] for each in candidates]
