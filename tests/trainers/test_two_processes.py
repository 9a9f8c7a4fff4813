"""Two processes train as one does, and stop together."""

import json
import signal
import socket
import subprocess
import sys

import pytest
from faults import run_with_fault
from files import ROOT, read_lines, same_weights
from safetensors.torch import load_file
from smoke_runs import SMOKE
from tiny_trainers import logged
from torch.testing import assert_close
from torchrun_policy_trainers import FIGURES, train, train_probe, train_vlm

from visp_trl.models.tiny import tiny_model


@pytest.fixture(scope="module")
def launched(tmp_path_factory, posts):
    folder = tmp_path_factory.mktemp("two")
    tiny_model("qwen-vl")  # Transformers saves nothing in the second process, which might be the first to ask
    (folder / "rows.json").write_text(json.dumps(posts[:13]))
    assert (
        run_with_fault([*SMOKE, "--output_dir", folder / "moved"], folder / "log", signal.SIGTERM, "step", "ppo", 0)
        == 130
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    done = subprocess.run(
        [*torchrun, ROOT / "tests/support/torchrun_policy_trainers.py", folder],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    assert [rank["world_size"] for rank in ranks] == [2, 2]
    return folder, ranks, done


@pytest.mark.slow
def test_two_processes_make_one_processs_update_and_logs(launched, posts, tmp_path):
    folder, ranks, _ = launched
    alone = train(tmp_path, posts[:13], 4)
    assert_close(
        load_file(folder / "two/model.safetensors"), load_file(tmp_path / "model.safetensors"), atol=1e-4, rtol=1e-4
    )
    for name in FIGURES:
        assert ranks[0][name] == ranks[1][name] == pytest.approx(logged(alone, name), abs=1e-3, rel=1e-3), name


@pytest.mark.slow
def test_two_processes_train_a_vision_language_model_as_one_does(launched, posts, tmp_path):
    train_vlm(tmp_path, posts[:13], 4)
    two, single = (load_file(folder / "adapter_model.safetensors") for folder in (launched[0] / "vlm", tmp_path))
    assert_close(two, single, atol=1e-4, rtol=1e-4)
    assert max(weight.abs().max() for name, weight in single.items() if "lora_B" in name) > 1e-3


@pytest.mark.slow
def test_two_processes_train_the_weights_of_a_loss_as_one_does(launched, posts, tmp_path):
    first, second = (rank["probe"] for rank in launched[1])
    assert first == second
    assert first["head.weight"] == pytest.approx(train_probe(tmp_path, posts[:13], 4, 0)["head.weight"], abs=1e-4)


@pytest.mark.slow
def test_both_processes_stop_early_by_the_firsts_figures_and_draw_lazy_weights_alike(launched):
    first, second = (rank["early"] for rank in launched[1])
    assert first == second and first[:2] == [2, 1]


@pytest.mark.slow
def test_ties_are_judged_over_both_processes(launched):
    first, second = (rank["ties"] for rank in launched[1])
    assert first == second
    assert (first["one tied"], first["k = 1"]) == ([0.5, 0.5], [0, 0])
    assert "No reward told two completions apart in 1 rollout" in first["both tied"]


@pytest.mark.slow
def test_a_process_with_only_empty_candidates_does_not_hang(launched):
    assert [(rank["empty"], rank["finite"]) for rank in launched[1]] == [(False, True), (True, True)]


@pytest.mark.slow
def test_a_reward_that_fails_or_hangs_in_one_process_saves_and_stops_both(launched):
    folder, ranks, _ = launched
    assert "another process" in ranks[0]["fail"] and "the judge is down" in ranks[1]["fail"]
    assert all("Step 2 is saved" in rank["fail"] and "saving step 2" in rank["hang"] for rank in ranks)
    assert same_weights(folder / "fail/model.safetensors", folder / "two/model.safetensors")
    assert same_weights(*(folder / name / "checkpoint-2/model.safetensors" for name in ("fail", "hang")))


@pytest.mark.slow
def test_one_process_writes(launched, run):
    folder, _, done = launched
    steps = [
        [(line["stage"], line["step"]) for line in read_lines(trained / "metrics.jsonl")]
        for trained in (folder / "run", run)
    ]
    assert steps[0] == steps[1]
    assert done.stdout.count("The verdict on model") == 2  # once for each of the two runs


@pytest.mark.slow
def test_a_run_moves_from_one_process_to_two(launched, run):
    folder, _, done = launched
    assert "moved/ppo/checkpoint-2" in done.stderr
    assert_close(
        *(load_file(trained / "model/model.safetensors") for trained in (folder / "moved", run)), atol=2e-3, rtol=0
    )
    rewards = [
        [line["reward"] for line in read_lines(trained / "metrics.jsonl") if "reward" in line]
        for trained in (folder / "moved", run)
    ]
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-5)
