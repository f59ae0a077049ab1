"""Real processes under `accelerate launch`, with the files of configs/accelerate.

Imports would take most of the time, so most launchers are forked with them made, and fork their
ranks. One launch of each distributed type is fresh: all its processes start as a user's do.
"""

import json
import shutil
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests import forked, tiny

pytestmark = pytest.mark.slow

CONFIGS = Path(__file__).parents[2] / "configs/accelerate"
TOLERANCE = 1e-4  # ranks add gradients in another order; the steps move weights by about 1e-2
# Five sequences in micro-batches of one: rank 1 has nothing in each step's last pass.
RECIPE = "--global-batch", 5, "--micro-batch", 1, "--draft-layers", 2, "--precision", "fp32"
SHARDED = {
    "ddp": [],
    "fsdp2": ["weights", "optimizer state"],
    "zero1": ["master weights", "optimizer state"],
    "zero2": ["master weights", "optimizer state"],
    "zero3": ["weights", "master weights", "optimizer state"],
}
FORKING = {"PET_START_METHOD": "fork", "PET_RUN_PATH": "1"}  # torchrun's flags, as variables


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def started(backend, arguments, *flags, port=None, cwd=".", fresh=False):
    command = ["-m", "accelerate.commands.launch", *flags]
    command += ["--config_file", CONFIGS / f"{backend}.yaml", "--num_processes", 2]
    command += ["--main_process_port", port or free_port()]
    environment = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    if fresh:
        command += ["-m", "blockdraft"]
    else:
        command += [Path(__file__).with_name("forked_rank.py")]
        environment |= FORKING
    return forked.python(*command, *arguments, environment=environment, cwd=cwd, fresh=fresh)


def launch(backend, *arguments, fresh=False):
    with started(backend, arguments, fresh=fresh) as job:
        assert job.wait() == 0, job.err
        return job.out, job.err


def on_two_nodes(arguments, folders):
    """Two launchers on loopback, with one process each. Returns what each printed, or None."""
    port, nodes = free_port(), []
    with ExitStack() as stack:
        for rank, cwd in enumerate(folders):
            flags = "--num_machines", 2, "--machine_rank", rank, "--main_process_ip", "127.0.0.1"
            nodes.append(
                stack.enter_context(started("fsdp2", arguments, *flags, port=port, cwd=cwd))
            )
        return [node.err if node.wait() else None for node in nodes]


def assert_same_training(ours, expected):
    last = [max(run.glob("checkpoints/step-*")) for run in (ours, expected)]
    drafts = [run / "draft/model.safetensors" for run in (ours, expected)]
    for paths in (last, drafts):
        torch.testing.assert_close(*map(load_file, paths), atol=TOLERANCE, rtol=0)
    lines = [(run / "metrics.jsonl").read_text().splitlines() for run in (ours, expected)]
    for one, other in zip(*(map(json.loads, each) for each in lines), strict=True):
        for key in ("loss", "gradient_norm", "validation_acceptance_length"):
            assert one.get(key, 0) == pytest.approx(other.get(key, 0), rel=1e-3)
        assert one.get("health", {}) == pytest.approx(other.get("health", {}), abs=0.01)


@pytest.mark.parametrize("backend", SHARDED)
def test_a_back_end_shards_its_state_and_ends_with_the_weights_of_one_process(
    backend, cli, prepared, tmp_path
):
    """Both continue a checkpoint that one process wrote, and save and validate on the way."""
    flags = "train", "--data", prepared, *RECIPE, "--checkpoint-every", 3, "--out"
    for run in ("one", "two"):
        cli(*flags, tmp_path / run, "--steps", 2)
    cli(*flags, tmp_path / "one", "--steps", 8, "--micro-batch", 5)
    flags += tmp_path / "two", "--steps", 8, "--activation-checkpointing"
    out, err = launch(backend, *flags, fresh=backend in ("ddp", "zero3"))
    assert not out
    assert err.count("A new run with --global-batch 6 would use them all") == 1
    assert err.count("FutureWarning") < 10
    assert_same_training(tmp_path / "two", tmp_path / "one")
    record = json.loads((tmp_path / "two/run.json").read_text())["train"]
    assert (record["backend"], record["processes"]) == (backend, 2)
    assert [name for name, share in record["held"].items() if share < 0.51] == SHARDED[backend]


@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero3"])
def test_a_low_precision_composes_with_a_back_end(backend, cli, prepared, tmp_path):
    """With one sequence in each pass, both runs quantize the same tensors."""
    flags = "train", "--data", prepared, "--precision", "fp8-nvfp4", "--emulate", "--steps", 3
    flags += "--global-batch", 2, "--micro-batch", 1, "--activation-checkpointing", "--out"
    cli(*flags, tmp_path / "one")
    launch(backend, *flags, tmp_path / "two")
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_two_nodes_end_with_the_weights_of_one_process(cli, prepared, tmp_path):
    """With one sequence a step, the second node never has anything to train on."""
    flags = "train", "--data", prepared, "--global-batch", 1, "--steps", 6, "--out"
    cli(*flags, tmp_path / "one")
    assert on_two_nodes((*flags, "two"), [tmp_path, tmp_path]) == [None, None]
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_in_bf16_a_step_that_is_not_finite_on_one_rank_is_skipped_on_all(cli, prepared, tmp_path):
    flags = "train", "--data", prepared, "--precision", "bf16", "--global-batch", 2, "--steps", 11
    cli(*flags, "--out", tmp_path / "one")
    features = shutil.copytree(tmp_path / "one/features", tmp_path / "two/features")
    tiny.poison(sorted(features.iterdir())[:3])
    launch("zero2", *flags, "--out", tmp_path / "two")
    lines = (tmp_path / "two/metrics.jsonl").read_text().splitlines()
    assert 1 <= [json.loads(line)["loss"] for line in lines].count(None) <= 3
    (saved,) = tmp_path.glob("two/checkpoints/*")
    assert all(tensor.isfinite().all() for tensor in load_file(saved).values())


def test_a_folder_that_the_nodes_do_not_share_is_refused(prepared, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    errors = on_two_nodes(("train", "--data", prepared), [tmp_path, tmp_path / "elsewhere"])
    assert all("Give --out a folder that all nodes share" in error for error in errors)


def test_sigterm_to_one_rank_saves_on_all_and_one_process_continues(cli, prepared, tmp_path):
    flags = "train", "--data", prepared, *RECIPE, "--checkpoint-every", 10**6, "--out", tmp_path
    metrics = tmp_path / "metrics.jsonl"
    with started("fsdp2", (*flags, "--steps", 10**6), fresh=True) as job:
        while not (metrics.exists() and metrics.stat().st_size):
            assert job.process.is_alive(), job.err
            time.sleep(0.05)
        workers = psutil.Process(job.process.pid).children()
        next(w for w in workers if w.environ().get("RANK") == "1").send_signal(signal.SIGTERM)
        job.wait(60)
        err = job.err
    step = len(metrics.read_text().splitlines())
    assert f"Saved step {step}." in err
    assert (tmp_path / "draft/config.json").exists()
    assert f"Continuing from step {step}." in cli(*flags, "--steps", step + 1).err


def test_a_whole_run_and_eval_with_a_sharded_target_equal_those_of_one_process(
    cli, target_folder, prompts, tmp_path
):
    flags = "run", "--target", target_folder, "--data", prompts, "--max-new-tokens", 12, *RECIPE
    # Recency heads have large scores, which magnify the sharded target's other rounding.
    flags += "--recency-share", 0
    flags += "--steps", 6, "--batch-size", 2, "--max-prompts", 23, "--features", "live", "--out"
    runs = tmp_path / "one", tmp_path / "two"
    cli(*flags, runs[0])
    out, err = launch("ddp", *flags, runs[1], "--shard-target")
    assert (out.count("acceptance length"), err.count("sharded 2 ways")) == (1, 1)
    assert len(list(runs[1].glob("data/shard-*-1.arrow"))) == 2
    one, two = ([sample.ids.tolist() for sample in tiny.stored_samples(run)] for run in runs)
    assert one == two
    assert_same_training(*runs)

    flags = "eval", "--draft", runs[0] / "draft", "--prompts", prompts, "--max-new-tokens", 12
    flags += "--limit", 7, "--timed", 3, "--json"
    cli(*flags, runs[0] / "eval.json")
    launch("zero3", *flags, runs[1] / "eval.json", "--shard-target")
    one, two = (json.loads((run / "eval.json").read_text())["domains"]["counting"] for run in runs)
    for key in ("prompts", "timed_prompts", "tokens", "acceptance_by_position", "differences"):
        assert one[key] == two[key]
    for key in ("lookup", "draft_tree", "seen_prompts"):
        assert one[key] == two[key]


def test_a_later_round_on_two_processes_equals_that_of_one(cli, target_folder, tmp_path):
    log = tmp_path / "log.jsonl"
    records = [{"prompt": f"Count to {n}", "app": n % 2} for n in range(40)]
    flags = "run", "--target", target_folder, "--data", log, "--max-new-tokens", 6, *RECIPE
    flags += "--recency-share", 0, "--steps", 4, "--group-by", "app", "--features", "live", "--out"
    tiny.write_jsonl(log, records[:20])
    cli(*flags, tmp_path / "one")
    runs = tmp_path / "one", shutil.copytree(tmp_path / "one", tmp_path / "two")
    tiny.write_jsonl(log, records)
    cli(*flags, runs[0])
    launch("fsdp2", *flags, runs[1], "--shard-target")
    assert_same_training(*runs)
    one, two = (json.loads((run / "report.json").read_text()) for run in runs)
    assert (one["validation"], list(one["domains"])) == (two["validation"], list(two["domains"]))
