"""Real processes that are killed, interrupted or run out of disk."""

import json
import os
import random
import resource
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from blockdraft.cli import main
from tests import tiny
from tests.forked import PROCESSES

pytestmark = pytest.mark.slow


def start(*arguments):
    process = PROCESSES.Process(target=main, args=([str(word) for word in arguments],), daemon=True)
    process.start()
    return process


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive()
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def freeze_while_writing(folder, process):
    """Stop the process at a moment when a file in `folder` is half written."""
    earlier = set(folder.glob(".*.partial"))

    def is_caught():
        if set(folder.glob(".*.partial")) - earlier:
            os.kill(process.pid, signal.SIGSTOP)
            time.sleep(0.02)
            if set(folder.glob(".*.partial")) - earlier:
                return True
            os.kill(process.pid, signal.SIGCONT)
        return False

    wait_for(is_caught, process)


def freeze_after_progress(path, seconds, process):
    def stamp():
        return path.stat().st_mtime_ns if path.exists() else None

    before = stamp()
    wait_for(lambda: stamp() != before, process)
    time.sleep(seconds)
    os.kill(process.pid, signal.SIGSTOP)


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_twenty_kills_leave_the_weights_of_an_undisturbed_run(target_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"Say {n}"} for n in range(240)])
    flags = "run", "--target", target_folder, "--data", data, "--max-new-tokens", 12
    flags += "--temperature", 0.5, "--batch-size", 2, "--max-prompts", 240, "--steps", 200
    flags += "--checkpoint-every", 4, "--global-batch", 2, "--out"
    whole, killed, chance = tmp_path / "whole", tmp_path / "killed", random.Random(0)
    start(*flags, whole).join()

    preparing = [chance.choice(["features", "data/manifest.json"]) for _ in range(7)] + ["data"]
    training = ["checkpoints"] * 4 + ["metrics.jsonl"] * 7
    for number, moment in enumerate([*preparing, "draft", *chance.sample(training, 11)]):
        process = start(*flags, killed)
        if "." in moment:
            freeze_after_progress(killed / moment, chance.uniform(0, 0.15), process)
        else:
            freeze_while_writing(killed / moment, process)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert (killed / "metrics.jsonl").exists() == (number >= len(preparing))
    start(*flags, killed).join()

    for name in ("checkpoints/step-000000200.safetensors", "draft/model.safetensors"):
        torch.testing.assert_close(
            load_file(killed / name), load_file(whole / name), atol=0, rtol=0
        )
    assert losses(killed) == losses(whole)
    assert (killed / "report.json").exists()
    assert not list(killed.rglob("*.partial"))


def test_a_kill_during_a_sharded_save_leaves_the_weights_of_an_undisturbed_run(
    cli, prepared, tmp_path
):
    flags = "train", "--data", prepared, "--steps", 24, "--global-batch", 2
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    cli(*flags, "--out", whole)
    flags += "--checkpoint-layout", "sharded", "--checkpoint-minutes", 1e-9, "--out", killed
    process = start(*flags)
    wait_for(lambda: list(killed.glob("checkpoints/step-*.safetensors")), process)
    freeze_while_writing(killed / "checkpoints", process)
    process.kill()
    process.join()
    shown = cli(*flags).err
    assert "Continuing from step" in shown
    assert "damaged" not in shown
    name = "draft/model.safetensors"
    assert (killed / name).read_bytes() == (whole / name).read_bytes()
    assert len(list(killed.glob("checkpoints/*.parts"))) == 3
    assert not list(killed.rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_that_was_reached(number, prepared, tmp_path):
    counts = "--steps", 10**6, "--checkpoint-every", 10**6
    process, metrics = (
        start("train", "--data", prepared, "--out", tmp_path, *counts),
        tmp_path / "metrics.jsonl",
    )
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
    os.kill(process.pid, number)
    process.join(60)
    (saved,) = tmp_path.glob("checkpoints/*")
    assert saved.name == f"step-{len(losses(tmp_path)):09d}.safetensors"


def test_a_full_disk_leaves_the_last_checkpoint_usable_and_says_so(cli, prepared, tmp_path):
    flags = "train", "--data", prepared, "--out", tmp_path, "--checkpoint-every", 2, "--steps"
    cli(*flags, 2)
    (saved,) = tmp_path.glob("checkpoints/*")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (saved.stat().st_size - 1000, limits[1]))
    try:
        shown = cli(*flags, 4, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{saved} is still usable" in shown.err
    assert list((tmp_path / "checkpoints").iterdir()) == [saved]
    assert "Continuing from step 2" in cli(*flags, 4).err
