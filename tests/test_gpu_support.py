"""A GPU is used, or the user is told why not. The driver and the card are made up."""

import os
from datetime import timedelta

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from files import ROOT
from smoke_runs import SMOKE

from visp_trl import launch as processes
from visp_trl import load_settings, runtime
from visp_trl.gpu_support import gpu_problem

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(driver, capability, cuda="13.0", starts=False):
        (tool := tmp_path / "nvidia-smi").write_text(
            f'#!/bin/sh\ncase "$1" in *name) echo Card;; *driver_version) echo {driver};; '
            f"*) {f'echo {capability}' if capability else 'exit 2'};; esac\n"
        )
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: tuple(map(int, capability.split("."))))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: CUDA_13 if cuda == "13.0" else CUDA_12)

    return build


@pytest.mark.parametrize(
    ("driver", "capability", "cuda", "starts", "phrases"),
    [
        ("535.104.05", "8.0", "13.0", False, ["driver 580 or later, and this one is 535", "+cu126 ", "whl/cu126"]),
        ("470.82", None, "13.0", False, ["Update NVIDIA's driver to 525", "whl/cu126"]),
        ("570.86", "12.0", "13.0", False, ["Update NVIDIA's driver to 580", "whl/cu130"]),
        ("580.65", "7.0", "13.0", True, ["no kernels", "capability 7.0", "whl/cu126"]),
        ("580.65", "12.0", "12.6", True, ["no kernels", "whl/cu130"]),
        ("580.65", "3.7", "12.6", True, ["no kernels", "cards that it supports"]),
        ("580.65", "8.9", None, False, ["without CUDA", "whl/cu130"]),
        ("580.65", "8.9", "13.0", False, ["CUDA did not start"]),
    ],
)
def test_an_unusable_gpu_gets_its_cause_and_the_build_that_fits(machine, driver, capability, cuda, starts, phrases):
    machine(driver, capability, cuda, starts)
    problem = gpu_problem()
    assert [phrase for phrase in phrases if phrase not in problem] == []


@pytest.mark.parametrize(("capability", "cuda"), [("7.5", "13.0"), ("8.9", "13.0"), ("13.0", "13.0"), ("9.0", "12.6")])
def test_a_supported_card_is_no_problem(machine, capability, cuda):
    machine("580.65", capability, cuda, starts=True)
    assert gpu_problem() is None


@pytest.mark.parametrize("visible", ["", "-1"])
def test_a_hidden_gpu_is_no_problem(machine, monkeypatch, visible):
    machine("535.104.05", "8.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_problem() is None


def test_a_command_stops_before_training_unless_told_to_use_the_cpu(machine, refused, tmp_path):
    machine("535.104.05", "8.0")
    message = refused(*(word for word in SMOKE if word != "--use_cpu"), "--output_dir", tmp_path / "run")
    assert "whl/cu126" in message and "--use_cpu" in message and not (tmp_path / "run").exists()
    assert runtime.choose_device(use_cpu=True).type == "cpu"


def test_python_and_a_build_without_cuda_warn_and_go_on(machine, caplog):
    machine("535.104.05", "8.0")
    assert runtime.default_device().type == "cpu" and "whl/cu126" in caplog.text
    machine("580.65", "8.0", cuda=None)
    assert runtime.choose_device(use_cpu=False).type == "cpu" and "without CUDA" in caplog.text


def test_no_launch_config_overrides_cuda_visible_devices():
    chosen = {file.stem: load_config_from_file(str(file)).gpu_ids for file in (ROOT / "accelerate_configs").iterdir()}
    assert "single_gpu" in chosen
    assert set(chosen.values()) <= {None, "all"}  # Accelerate writes any other value over the variable


def test_processes_wait_for_a_day_of_the_first_ones_downloads_and_ocr(monkeypatch):
    class Opened(Exception):
        pass

    def open_group(**options):
        raise Opened(options.get("timeout", timedelta(minutes=10)))

    launch = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": "29500"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.distributed, "init_process_group", open_group)
    with pytest.raises(Opened) as opened:
        processes.start(load_settings("smoke", use_cpu=True))
    assert opened.value.args[0] > timedelta(days=1)
