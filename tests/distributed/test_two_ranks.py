"""Processes under torchrun, which talk on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

QUICK = ["ddp", "fsdp", "tensor_parallel", "collectives", "shared_cache"]
SLOW = ["fsdp_compiled_whole", "sequence_parallel"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_ranks_pass(ranks, backend, cases):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo")
    command = [*torchrun, *meeting, Path(__file__).with_name("ranks.py"), backend, *cases]
    done = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    passed = sorted(line for line in done.stdout.splitlines() if line.startswith("rank "))
    assert passed == sorted(f"rank {rank} passed {case}" for rank in range(ranks) for case in cases)


@pytest.mark.parametrize("cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)], ids=" ".join)
def test_ranks_agree_with_eager(cases):
    assert_ranks_pass(2, "gloo", cases)


@pytest.mark.gpu
def test_one_rank_agrees_with_eager_through_nccl():
    assert_ranks_pass(1, "nccl", ["ddp", "fsdp", "fsdp_compiled_whole"])
