"""Under DDP and FSDP the drop-in trainers make TRL's update, and no process waits for a layer that another skips."""

import socket

import pytest
import torch
from architectures import assert_same_tensors
from distributed_trl_trainers import train_with_both
from forks import exit_status, start


@pytest.mark.slow
def test_two_processes_make_trls_update(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    logs = {rank: tmp_path / f"{rank}.log" for rank in "01"}
    children = [start(train_with_both, tmp_path, log=logs[rank], RANK=rank, LOCAL_RANK=rank, **group) for rank in logs]
    assert list(map(exit_status, children)) == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs.values())
    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    assert len(ranks[0]) == 6
    for (launch, job), result in (item for results in ranks for item in results.items()):
        assert (result["world_size"], result["is_sharded"], result["has_failed"]) == (2, launch == "fsdp", False)
        assert_same_tensors(*result["updates"], 5e-3)
        assert job == "dpo" or result["tokens"][0] < 0.8 * result["tokens"][1]
