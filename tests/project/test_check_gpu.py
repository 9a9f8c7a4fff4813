"""The logic of `make check-gpu`, on the CPU and at tiny size."""

import json
import os
import time
from functools import partial
from operator import truediv
from unittest import mock

import cases
import check_gpu
import pytest
import torch
from check_gpu import Case, Row, passed, plan, run_cases, table
from files import write_lines
from random_models import ARCHITECTURES, CannotBuild, architecture
from worker import Failed, Worker

from visp_trl import load_settings
from visp_trl.settings.loading import presets
from visp_trl.trainers import checkpoints


def test_without_a_gpu_it_says_so_and_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        check_gpu.main([])


def test_the_plan_has_every_preset_in_each_precision_of_the_card():
    planned = [(case.name, case.precision) for case in plan(has_bf16=True)]
    assert {(name, precision) for name in presets() for precision in ("no", "bf16", "fp16")} <= set(planned)
    assert {("paper, resumed", "bf16"), ("ppo_step.py", "bf16")} <= set(planned)
    for name in ("Qwen2.5-VL", "Qwen3-VL", "Gemma 3"):
        assert {(name, "bf16"), (f"{name}, 4 bits", "bf16")} <= set(planned)
    assert not [name for name, precision in planned if "Gemma" in name and precision == "fp16"]
    assert {case.precision for case in plan(has_bf16=False)} == {"no", "fp16"}
    assert all((check_gpu.ROOT / f"benchmarks/{name}.py").exists() for name in check_gpu.BENCHMARKS)


@pytest.mark.slow
def test_the_drop_in_check_passes_on_the_cpu_and_leaves_out_what_is_missing():
    assert float(cases.run_drop_in("SDPA", "no").note.split()[-1]) < 1e-3
    assert cases.attempt("run_drop_in", "FSDP", "no") == "it needs two GPUs"


def test_the_stand_ins_have_the_published_sizes():
    with torch.device("meta"):
        millions = [round(architecture(name).base_model.num_parameters() / 1e6) for name in ARCHITECTURES]
    assert millions == [139, 112, 66, 109, 88, 109]
    with pytest.raises(CannotBuild, match="lab/unknown"):
        architecture("lab/unknown")


def test_the_vision_language_preset_gets_its_stand_in(tmp_path, monkeypatch):
    monkeypatch.setattr("random_models.random_smolvlm", lambda name: "random-smolvlm")
    monkeypatch.setattr("random_models.architecture", lambda name, tiny: architecture(name, tiny=True))
    with mock.patch.dict(os.environ, VISP_CACHE=str(tmp_path)):
        models = cases._stand_ins(load_settings("vlm"), tiny=False)
    assert models["policy_model"] == "random-smolvlm" and "text_model" not in models


def test_an_error_a_crash_or_a_hang_costs_one_row(tmp_path):
    worker = Worker(tmp_path / "log")
    calls = [partial(truediv, 1, 0), partial(os._exit, 3), partial(tuple, ["fine", 1.25]), partial(str, "no recipe")]
    try:
        rows = list(run_cases([Case("it", "no", call) for call in calls], worker, time.monotonic() + 120))
        with pytest.raises(Failed, match="time ran out"):
            worker.call(partial(time.sleep, 600), 0.1)
    finally:
        worker.stop()
    assert [(row.result, row.peak_gb, row.note) for row in rows] == [
        ("FAILED", "", "ZeroDivisionError: division by zero"),
        ("FAILED", "", "its process ended with status 3"),
        ("ok", "1.2", "fine"),
        ("left out", "", "no recipe"),
    ]
    assert "Traceback" in (tmp_path / "log").read_text()
    late = list(run_cases([Case("it", "no", calls[2])], worker, deadline=0))
    assert [passed(some) for some in (rows[2:], rows[1:], rows[3:], rows[2:] + late)] == [True, False, False, False]
    assert table([Row("a", "no", "ok", "3", "1.0", "b|c\nd")]).splitlines()[2] == "| a | no | ok | 3 | 1.0 | b/c d |"


def test_it_prints_one_table_and_fails_if_a_case_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(check_gpu, "describe_gpu", lambda: ("A card", True))
    planned = [Case("gpu", "no", partial(os.getenv, "CUDA_VISIBLE_DEVICES")), Case("a", "no", partial(tuple, ["", 2]))]
    monkeypatch.setattr(check_gpu, "plan", lambda _: planned)
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="3,1"):
        check_gpu.main([])
        assert "| gpu | no | left out |  |  | 3 |\n| a | no | ok |" in capsys.readouterr().out
        planned.append(Case("b", "fp16", partial(truediv, 1, 0)))
        with pytest.raises(SystemExit, match="did not pass"):
            check_gpu.main([])
    assert "| b | fp16 | FAILED |" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["check-gpu.log"]


@pytest.mark.slow
def test_a_preset_runs_on_stand_ins():
    (case,) = [case for case in plan(has_bf16=False) if case[:2] == ("best", "no")]
    note, _ = case.run(True)  # tiny
    assert note.startswith("reward + sft + ppo, logprob_gap")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen2.5-VL, 4 bits", "Qwen3-VL", "Gemma 3, 4 bits"])
def test_a_family_runs_on_a_stand_in(name, monkeypatch):
    monkeypatch.setattr(cases, "_STEPS", 1)
    (case,) = [case for case in plan(has_bf16=False) if case[:2] == (name, "no")]
    note, _ = case.run(True)  # tiny
    assert note.startswith("sft + ppo, logprob_gap") and float(note.split()[-1]) < 1e-3


@pytest.mark.slow
def test_a_resume_passes_only_if_it_restores_the_weights(monkeypatch):
    assert cases.resume_preset("paper", "no", tiny=True).note == "went on from step 2"
    monkeypatch.setattr(checkpoints, "restore_weights", lambda *_: None)
    with pytest.raises(AssertionError, match="another policy"):
        cases.resume_preset("paper", "no", tiny=True)


def test_a_loss_that_is_not_finite_fails(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"stage": "sft", "step": 2, "loss": float("nan")}])
    with pytest.raises(AssertionError, match="nan at step 2 of sft"):
        cases.check_run(tmp_path)


def test_a_benchmarks_last_line_is_read(tmp_path):
    figures = {"vs_stock": 3.1, "sides": {"tuned": {"peak_memory_gb": 6.7}}}
    (tmp_path / "step.py").write_text(f"print('a table')\nprint({json.dumps(figures)!r})")
    assert cases.run_benchmark(tmp_path / "step.py") == ("vs_stock 3.1", 6.7)
