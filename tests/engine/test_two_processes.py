"""Under DDP and FSDP the drop-in trainers make TRL's update, and no process waits for a layer that another skips."""

import socket
import subprocess
import sys

import pytest
import torch
from architectures import assert_same_tensors
from files import ROOT


@pytest.mark.slow
def test_two_processes_make_trls_update(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    command = [*torchrun, f"--master_port={port}", ROOT / "tests/support/torchrun_trl_trainers.py", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-6000:]
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    assert len(ranks[0]) == 6
    for (launch, job), result in (item for results in ranks for item in results.items()):
        assert (result["world_size"], result["is_sharded"], result["has_failed"]) == (2, launch == "fsdp", False)
        assert_same_tensors(*result["updates"], 5e-3)
        assert job == "dpo" or result["tokens"][0] < 0.8 * result["tokens"][1]
