"""A job: the processes that hold one run folder, and the target that they share."""

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from filelock import FileLock, Timeout

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import DeviceSettings, Precision
from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.files import check_version, read_json, write_json
from blockdraft.run.memory import Estimate
from blockdraft.target.adapter import Target
from blockdraft.target.loading import default_device, load_target
from blockdraft.train.launch import Launch

VERSION = 1
LONGEST_WAIT = timedelta(hours=2)  # the other ranks wait while the first reads the sources
SHARING_SECONDS = 10  # a network file system may show a new file late


@dataclass
class Job:
    folder: Path
    accelerator: Accelerator
    launch: Launch
    precision: Precision
    devices: DeviceSettings
    budget: Budget
    loaded: Target | None = None

    @property
    def on_gpu(self) -> bool:
        return self.accelerator.device.type == "cuda"

    def estimate(self, name: str, length: int) -> Estimate:
        return Estimate.of_target(name, self.precision, self.devices, length)

    def target(self, name: str) -> Target:
        """The target, loaded once for all stages."""
        if self.loaded is None:
            with self.budget.paused():
                self.loaded = load_target(name, self.precision, self.devices.shard_target)
            dtype = str(self.loaded.dtype).removeprefix("torch.")
            parts = f", sharded {ranks.count()} ways" if self.loaded.sharded else ""
            note(f"Target: {name}, in {dtype} on {self.loaded.device.type}{parts}.")
        return self.loaded

    def recorded(self) -> dict[str, Any]:
        return ranks.on_main(self._read)

    def record(self, stage: str, settings: dict[str, Any]) -> None:
        """Keep a stage's resolved settings and counts in run.json."""
        ranks.on_main(
            lambda: write_json(self.folder / "run.json", self._read() | {stage: settings})
        )

    def _read(self) -> dict[str, Any]:
        path = self.folder / "run.json"
        stored = read_json(path) if path.exists() else {"format_version": VERSION}
        check_version(stored.get("format_version"), VERSION, path)
        return stored


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in settings.items())


@contextmanager
def join_ranks() -> Iterator[tuple[Accelerator, Launch]]:
    launch, on_cpu = Launch.take(), default_device().type == "cpu"
    handlers = [DistributedDataParallelKwargs(broadcast_buffers=False)]
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        handlers.append(InitProcessGroupKwargs("gloo" if on_cpu else "nccl", timeout=LONGEST_WAIT))
    # The student casts for itself, so that every back end computes alike.
    accelerator = Accelerator(cpu=on_cpu, mixed_precision="no", kwargs_handlers=handlers)
    if ranks.count() == 1 and {"ACCELERATE_USE_CPU", "MASTER_PORT"} <= set(os.environ):
        note(
            "Warning: accelerate started one process only, and with --cpu it ignores FSDP and "
            "DeepSpeed. Launch with a file of configs/accelerate, which work on a CPU too."
        )
    yield accelerator, launch
    accelerator.end_training()


def lock(folder: Path, stack: ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout as error:
        raise InputError(f"Another job holds {folder}. Wait, or choose another --out.") from error
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Change --out.") from error
    for stage in (".", "data", "features", "checkpoints", "draft", "source-*", "source-*/*"):
        for leftover in folder.glob(f"{stage}/.*.*.partial"):
            shutil.rmtree(leftover)


def check_shared(folder: Path) -> None:
    """Every rank must see a file that the main one has just made."""
    mark = folder / ranks.on_main(lambda: f".shared.{secrets.token_hex(8)}.partial")
    ranks.on_main(mark.touch)
    deadline = time.monotonic() + SHARING_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = ranks.gather(mark.exists())
    ranks.on_main(mark.unlink)
    if not all(seen):
        raise InputError(
            f"Rank {seen.index(False)} does not see the same {folder} as rank 0. "
            "Give --out a folder that all nodes share."
        )


@contextmanager
def open_job(
    out: str, precision: Precision, devices: DeviceSettings, budget: Budget
) -> Iterator[Job]:
    folder = Path(out).expanduser()
    with join_ranks() as (accelerator, launch), ExitStack() as stack:
        ranks.on_main(partial(lock, folder, stack))
        check_shared(folder)
        yield Job(folder, accelerator, launch, precision, devices, budget)
