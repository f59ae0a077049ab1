"""A job: the processes that hold one run folder, and the target that they share."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from filelock import FileLock, Timeout

from blockdraft.budget import Budget
from blockdraft.config import Precision
from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.files import check_version, read_json, write_json
from blockdraft.model.loading import default_device, load_target, pick_dtype
from blockdraft.model.target import Target

VERSION = 1
LONGEST_WAIT = timedelta(days=7)  # the other ranks wait while the first prepares data


@dataclass
class Job:
    folder: Path
    accelerator: Accelerator
    precision: Precision
    budget: Budget
    loaded: Target | None = None

    @property
    def on_gpu(self) -> bool:
        return self.accelerator.device.type == "cuda"

    def target(self, name: str) -> Target:
        """The target, loaded once for all stages."""
        if self.loaded is None:
            with self.budget.paused():
                self.loaded = load_target(name, self.precision)
            dtype = str(self.loaded.dtype).removeprefix("torch.")
            note(f"Target: {name}, in {dtype} on {self.loaded.device}.")
        return self.loaded

    def recorded(self) -> dict[str, Any]:
        path = self.folder / "run.json"
        stored = read_json(path) if path.exists() else {"format_version": VERSION}
        check_version(stored.get("format_version"), VERSION, path)
        return stored

    def record(self, stage: str, settings: dict[str, Any]) -> None:
        """Keep a stage's resolved settings and counts in run.json."""
        if self.accelerator.is_main_process:
            write_json(self.folder / "run.json", {**self.recorded(), stage: settings})


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in settings.items())


def make_accelerator(precision: Precision) -> Accelerator:
    for backend in ("FSDP", "DeepSpeed"):
        if os.environ.get(f"ACCELERATE_USE_{backend.upper()}", "").lower() == "true":
            raise InputError(f"{backend} is not supported. Launch with plain data parallelism.")
    device = default_device()
    backend = "gloo" if device.type == "cpu" else "nccl"
    is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    return Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="bf16" if pick_dtype(precision, device) == torch.bfloat16 else "no",
        gradient_accumulation_steps=1,
        kwargs_handlers=[] if is_alone else [InitProcessGroupKwargs(backend, timeout=LONGEST_WAIT)],
    )


@contextmanager
def open_job(out: str, precision: Precision, budget: Budget) -> Iterator[Job]:
    folder, accelerator = Path(out).expanduser(), make_accelerator(precision)
    with ExitStack() as stack:
        if accelerator.is_main_process:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
            except Timeout as error:
                raise InputError(
                    f"Another job holds {out}. Wait, or choose another --out."
                ) from error
            except OSError as error:
                raise InputError(
                    f"Cannot write to {out}: {error.strerror}. Change --out."
                ) from error
            for stage in ("", "data", "features", "checkpoints", "draft"):
                for leftover in (folder / stage).glob(".*.*.partial"):
                    leftover.unlink()
        accelerator.wait_for_everyone()
        yield Job(folder, accelerator, precision, budget)
        accelerator.end_training()
