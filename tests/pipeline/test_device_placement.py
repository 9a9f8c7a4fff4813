"""Training, generation and evaluation keep their tensors on one device, offline. See pretended_gpu.py."""

import json
import os
import subprocess
import sys

import pytest
from files import ROOT, picture, write_lines
from smoke_runs import FAST_METRICS

FAMILIES = {"visp": [], "vlm": ["--policy_model", "tiny:smolvlm"]}
COMMON = ["--data", "posts.jsonl", "--mixed_precision", "no", "--threads", 1]
TRAIN = ["train", "--config", "smoke", *COMMON, "--max_new_tokens", 4, "--sft_max_steps", 1, "--ppo_max_steps", 2]
WITH_DIP = ["--reward_data", "labelled.jsonl", "--dip_max_steps", 1]
CARELESS = """
import torch
def reward(completions, **_):
    scores = torch.ones(len(completions), device="cuda")
    return (scores + torch.ones(len(completions))).numpy()
"""


def write_tables(folder):
    """Twelve rows to train on and twelve labelled ones, with no image or text in common."""
    splits = ["train"] * 8 + ["validation"] * 2 + ["test"] * 2
    rows = [
        {"id": str(index), "split": split, "image": picture(folder / f"{index}.png", index), "text": f"so fun {index}"}
        for index, split in enumerate(splits * 2)
    ]
    write_lines(folder / "posts.jsonl", [row | {"target": "the rain", "ocr": "closed"} for row in rows[:12]])
    write_lines(folder / "labelled.jsonl", [row | {"label": index % 2} for index, row in enumerate(rows[12:])])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretended")
    write_tables(folder)
    commands = {}
    for family, flags in FAMILIES.items():
        model = ["--model", f"{family}/model", *COMMON]
        commands[f"train {family}"] = [*TRAIN, *WITH_DIP, *flags, "--output_dir", family]
        commands[f"generate {family}"] = ["generate", *model, "--output", f"{family}.jsonl"]
        commands[f"evaluate {family}"] = ["evaluate", *model, *FAST_METRICS, "--output_dir", f"{family}-report"]
    commands["use_cpu"] = [*TRAIN, "--reward", "visp/reward", "--use_cpu", "--output_dir", "cpu"]
    commands["careless"] = ["score", *COMMON, "--reward", "careless.py"]
    (folder / "careless.py").write_text(CARELESS)
    (folder / "commands.json").write_text(json.dumps({name: list(map(str, flags)) for name, flags in commands.items()}))
    # Importing the package here has set this, and the child must set it for itself.
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    done = subprocess.run(
        [sys.executable, ROOT / "tests/support/pretended_gpu.py", "commands.json", "outcomes.json"],
        cwd=folder,
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "generate", "evaluate"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_command_runs_on_the_gpu_alone(outcomes, family, command):
    assert outcomes[f"{command} {family}"] == {"used_gpu": True, "faults": [], "connections": 0}


@pytest.mark.slow
def test_use_cpu_leaves_the_gpu_unused_to_the_end_of_a_run(outcomes):
    assert outcomes["use_cpu"] == {"used_gpu": False, "faults": [], "connections": 0}


@pytest.mark.slow
def test_the_pretence_catches_a_misplaced_tensor(outcomes):
    assert [fault.split()[0] for fault in outcomes["careless"]["faults"]] == ["add", "numpy"]
