"""Metrics: always to metrics.jsonl, and to accelerate's trackers only when the user asks."""

import json
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from blockdraft import ranks
from blockdraft.config import TrackSettings
from blockdraft.errors import InputError, first_line
from blockdraft.files import atomic


def check_trackers(settings: TrackSettings) -> None:
    for name in settings.track or ():
        if find_spec(name) is None:
            raise InputError(f"--track {name} needs that package. Run `pip install {name}`.")
    if "wandb" in (settings.track or ()):
        import wandb

        try:
            wandb.login()
        except wandb.Error as error:
            raise InputError(
                f"--track wandb cannot log in: {first_line(error)}. "
                "Run `wandb login`, or set WANDB_MODE=offline."
            ) from error


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def trim_metrics(path: Path, step: int) -> None:
    """Drop the lines after a checkpoint, since their steps are about to run again."""
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True) if path.exists() else []
    kept = [line for line in lines if line.endswith("}\n") and json.loads(line)["step"] <= step]
    with atomic(path) as scratch:
        scratch.write_text("".join(kept), encoding="utf-8")


@dataclass(frozen=True)
class Log:
    path: Path | None  # None on every rank but the main one
    every: int
    trackers: list[Any]

    def write(self, step: int, figures: dict[str, Any]) -> None:
        if self.path is None:
            return
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **figures}) + "\n")
        scalars = {key: value for key, value in figures.items() if isinstance(value, int | float)}
        for position, share in enumerate(figures["acceptance_by_position"], 1):
            scalars[f"acceptance_by_position/{position}"] = share
        scalars |= {f"health/{key}": share for key, share in figures.get("health", {}).items()}
        for tracker in self.trackers:
            tracker.log(scalars, step=step)


@contextmanager
def open_log(
    folder: Path, settings: TrackSettings, run_id: str, step: int, config: dict[str, Any]
) -> Iterator[Log]:
    """Continue a run's metrics after `step`."""
    if ranks.rank():
        yield Log(None, settings.log_every, [])
        return
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    trim_metrics(folder / "metrics.jsonl", step)
    trackers = []
    if "wandb" in (settings.track or ()):
        run = {"id": run_id, "resume": "allow", "name": folder.resolve().name, "dir": folder}
        trackers.append(WandBTracker(settings.wandb_project, config=config, **run))
    if "tensorboard" in (settings.track or ()):
        trackers.append(TensorBoardTracker("tensorboard", folder, purge_step=step + 1))
    for tracker in trackers:
        tracker.start()
    try:
        yield Log(folder / "metrics.jsonl", settings.log_every, trackers)
    finally:
        for tracker in trackers:
            tracker.finish()
