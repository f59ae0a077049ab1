"""Real processes under torchrun, which `accelerate launch` wraps."""

import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.slow


def launch(*arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-port", port, "-m", "blockdraft", *arguments]
    subprocess.run([str(word) for word in command], check=True, timeout=240)


@pytest.mark.parametrize("global_batch", [1, 4])
def test_two_processes_end_with_the_weights_of_one(global_batch, cli, prepared, tmp_path):
    """With one sequence a step, the second process never has anything to train on."""
    flags = "train", "--data", prepared, "--steps", 6, "--global-batch", global_batch
    cli(*flags, "--out", tmp_path / "one")
    launch(*flags, "--out", tmp_path / "two")
    one, two = (load_file(tmp_path / run / "draft/model.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
