"""`visp train`'s help, its dry run and its last lines."""

import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
from files import ROOT, write_lines
from smoke_runs import SMOKE

from visp_trl import load_rewards, load_settings
from visp_trl.cli import main
from visp_trl.cli.parser import parse
from visp_trl.context import extraction
from visp_trl.pipeline.export import next_steps
from visp_trl.pipeline.inputs import load_inputs
from visp_trl.scoring.ranker import save_ranker
from visp_trl.settings.loading import flat_fields

LENGTH = str(ROOT / "rewards/length.py")


@pytest.fixture(params=["command", "recipe"])
def train(request, monkeypatch, capsys):
    def call(*flags):
        monkeypatch.setattr("sys.argv", ["sft_then_ppo.py", *map(str, flags)])
        try:
            if request.param == "command":
                main(["train", *map(str, flags)])
            else:
                runpy.run_path(str(ROOT / "recipes/sft_then_ppo.py"), run_name="__main__")
        except SystemExit as stop:
            assert not stop.code
        return capsys.readouterr().out

    return call


def test_the_help_is_short_and_true(train, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    brief, whole = train("--help"), train("--help_all")
    assert len(brief.splitlines()) <= 100 and max(map(len, brief.splitlines())) <= 80
    every = {*flat_fields(), "config", "dry_run", "help_all"}
    assert (
        set(re.findall(r"^  --(\w+)", brief, re.MULTILINE))
        < every
        == set(re.findall(r"^  --(\w+)", whole, re.MULTILINE))
    )
    examples = re.findall(r"^  visp (.*?)(?: {4}(?:checks|comments).*)?$", brief.replace("\\\n", ""), re.MULTILINE)
    assert [parse(shlex.split(example)).config for example in examples] == ["smoke", "photos", "cpu", "vlm"]


def test_a_dry_run_reads_one_picture_and_writes_nothing(train, posts, tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(extraction, "extract", lambda _, __, images, *___, **____: read.extend(images) or ["SALE"])
    rows = [{"image": row["image"], "Item": "mug", "text": row["text"], "split": "train"} for row in posts[:9]]
    flags = ["--data", write_lines(tmp_path / "t.jsonl", rows), "--prompt_template", "Sell the {item}: {OCR}"]
    flags += ["--reward", LENGTH, "--algorithm", "grpo", "--sft_max_steps", -1, "--sft_num_train_epochs", 2]
    flags += ["--push_to_hub", "--hub_model_id", "me/mugs"]
    plan = train(*SMOKE[1:], *flags, "--output_dir", tmp_path / "runs/dry", "--dry_run")
    assert "\nSell the mug: SALE\n" in plan and read == [posts[0]["image"]]
    assert re.search(r"SFT: +6 steps of 4 examples", plan)
    assert re.search(r"GRPO: +4 steps of 4 examples, 3 completions", plan)
    assert "DIP" not in plan and [path.name for path in tmp_path.iterdir()] == ["t.jsonl"]


@pytest.mark.slow
def test_a_dry_run_refuses_what_the_run_would(visp, refused, run, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert visp(*SMOKE, "--output_dir", run, "--dry_run").out.count("finished already") == 3
    assert "--ppo_k: was 3, now 4" in refused(*SMOKE, "--output_dir", run, "--dry_run", "--ppo_k", 4)
    assert (
        "finished"
        not in visp(*SMOKE, "--output_dir", run, "--dry_run", "--overwrite_output_dir").out.split(str(run))[0]
    )
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    (tmp_path / "bad.py").write_text("def reward(**_):\n    return 1 / 0")
    assert "ZeroDivisionError" in refused(*SMOKE, "--reward", tmp_path / "bad.py", "--dry_run")


@pytest.mark.slow
def test_a_run_ends_with_its_paths_and_a_command_that_works(visp, run):
    *_, model, report, command = visp(*SMOKE, "--output_dir", run).out.splitlines()
    assert (model, report) == (f"Model:  {run / 'model'}", f"Report: {run / 'report.html'}")
    assert visp(*shlex.split(command)[2:]).out.strip()


def test_the_next_command_names_plug_ins_and_keeps_a_target_as_text(tmp_path, posts):
    settings = load_settings("smoke", reward=f"{LENGTH}=2", output_dir=tmp_path)
    row = {"image": posts[0]["image"], "ocr": "", "target": "-it's $(rain)\x1b"}
    inputs = replace(load_inputs(settings), splits={"test": [row]})
    save_ranker(load_rewards(settings.reward), tmp_path / "model")
    arguments = parse(shlex.split(next_steps(tmp_path, inputs).splitlines()[-1])[2:])
    assert (arguments.target, arguments.reward) == ("-it's $(rain) ", [LENGTH])


@pytest.mark.parametrize(
    "call", ["visp_trl.cli.main(['train', '--help'])", "runpy.run_path('recipes/sft_then_ppo.py', run_name='__main__')"]
)
def test_help_imports_no_torch(call):
    code = f"import runpy, sys, visp_trl.cli\ntry: {call}\nfinally: assert 'torch' not in sys.modules"
    assert "--ppo_save_steps" in subprocess.check_output([sys.executable, "-c", code, "--help"], text=True, cwd=ROOT)
