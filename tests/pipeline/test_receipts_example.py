"""examples/receipts: its rewards give the right values, and its settings train."""

import json
import runpy

import pytest
from files import ROOT, read_lines, write_lines

from visp_trl import load_settings

FOLDER = ROOT / "examples/receipts"
RIGHT = '{"date": "24-01-18", "total": "2.50"}'


@pytest.mark.parametrize(
    ("answer", "valid", "fields"),
    [
        (RIGHT, True, 1),
        ('{\n "total": "2.50",\n "date": "24-01-18"\n}', True, 1),
        ('{"date": "24-01-18", "total": "2.5"}', True, 0.5),
        ('{"date": "2.50", "total": "24-01-18"}', True, 0),
        ('{"date": "24-01-18"}', False, 0),
        ('{"date": "24-01-18", "total": "2.50", "shop": "x"}', False, 0),
        (f"Here it is: {RIGHT}", False, 0),
        ("2.50", False, 0),
    ],
)
def test_the_rewards(answer, valid, fields):
    rewards = runpy.run_path(str(FOLDER / "rewards.py"))
    assert rewards["valid_json"]([answer]) == [valid]
    assert rewards["fields_right"]([answer], date=["24-01-18"], total=["2.50"]) == [fields]
    assert (rewards["likeness"]([answer], text=[RIGHT]) == [1]) == (answer == RIGHT)


@pytest.mark.slow
def test_it_is_short_and_runs(visp, posts, tmp_path, monkeypatch):
    assert sum(len((FOLDER / name).read_text().splitlines()) for name in ("rewards.py", "receipts.yaml")) < 50
    monkeypatch.chdir(ROOT)
    images = list(dict.fromkeys(row["image"] for row in posts))[:6]
    splits = ["test"] * 2 + ["train"] * 4
    rows = [
        {"image": image, "date": f"0{day}-01-18", "total": f"{day}.50", "split": split}
        for day, (image, split) in enumerate(zip(images, splits, strict=True))
    ]
    write_lines(table := tmp_path / "receipts.jsonl", rows)
    config, run = "examples/receipts/receipts.yaml", tmp_path / "run"
    flags = "--policy_model tiny:smolvlm --threads 1 --mixed_precision no --sft_max_steps 1 --ppo_max_steps 1 --ppo_k 4"
    visp("train", "--config", config, "--data", table, "--output_dir", run, *flags.split())
    sample = read_lines(run / "samples.jsonl")[0]
    assert json.loads(sample["text"]) == {"date": sample["date"], "total": sample["total"]}
    scores = json.loads((run / "report.json").read_text())["answers"]["scores"]
    assert {"base model", "SFT", "model"} <= scores.keys()
    assert len(scores["model"]) == len(load_settings(config).reward)
