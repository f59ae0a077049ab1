"""Metrics: always to metrics.jsonl, and to accelerate's trackers only when the user asks."""

import json
import re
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
from blockdraft.target.loading import default_device
from blockdraft.train.state import TrainState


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


@dataclass
class StepMetrics:
    loss: float | None  # None for a step that was skipped, like the next
    gradient_norm: float | None
    learning_rate: float
    acceptance_by_position: list[float]
    health: dict[str, float]  # now and then, the shares of values that quantization lost
    tokens: int
    seconds: float
    is_checkpoint: bool = False
    validation: float | None = None


def is_metrics(path: Path) -> bool:
    with path.open("rb") as file:
        return re.match(rb'\{"step": \d+, "loss": ', file.read(64)) is not None


def trim_metrics(path: Path, step: int) -> None:
    """Drop the lines after a checkpoint, since their steps are about to run again."""
    kept = []
    for line in path.read_bytes().splitlines(keepends=True) if path.exists() else []:
        logged = re.match(rb'\{"step": (\d{1,18}),', line)
        is_later = logged is not None and int(logged[1]) > step
        if line.endswith(b"\n") and not is_later:
            kept.append(line)
    with atomic(path) as scratch:
        scratch.write_bytes(b"".join(kept))


@dataclass(frozen=True)
class Log:
    path: Path
    every: int
    trackers: list[Any]  # on the main rank, which alone writes

    def is_due(self, step: int, metrics: StepMetrics) -> bool:
        return metrics.is_checkpoint or step % self.every == 0 or bool(metrics.health)

    def write(self, state: TrainState, metrics: StepMetrics) -> None:
        line: dict[str, Any] = {
            "loss": metrics.loss,
            "gradient_norm": metrics.gradient_norm,
            "learning_rate": metrics.learning_rate,
            "acceptance_by_position": metrics.acceptance_by_position,
            "tokens_per_second": metrics.tokens / metrics.seconds,
            "memory_gb": peak_memory_gb(default_device()),
            "seconds": round(state.seconds, 2),
        }
        if metrics.health:
            line["health"] = metrics.health
        if metrics.validation is not None:
            line["validation_acceptance_length"] = metrics.validation
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": state.step, **line}) + "\n")

        scalars = {key: value for key, value in line.items() if isinstance(value, int | float)}
        for position, share in enumerate(metrics.acceptance_by_position, 1):
            scalars[f"acceptance_by_position/{position}"] = share
        scalars |= {f"health/{key}": share for key, share in metrics.health.items()}
        for tracker in self.trackers:
            tracker.log(scalars, step=state.step)


@contextmanager
def open_log(path: Path, settings: TrackSettings, run_id: str, state: TrainState) -> Iterator[Log]:
    """Continue a run's metrics after the state's step. Trackers keep their files beside them."""
    ranks.on_main(lambda: trim_metrics(path, state.step))
    trackers = []
    if ranks.rank() == 0:
        from accelerate.tracking import TensorBoardTracker, WandBTracker

        folder = path.parent
        if "wandb" in (settings.track or ()):
            run = {"id": run_id, "resume": "allow", "name": folder.resolve().name, "dir": folder}
            config = state.to_json()["settings"]
            trackers.append(WandBTracker(settings.wandb_project, config=config, **run))
        if "tensorboard" in (settings.track or ()):
            trackers.append(TensorBoardTracker("tensorboard", folder, purge_step=state.step + 1))
    for tracker in trackers:
        tracker.start()
    try:
        yield Log(path, settings.log_every, trackers)
    finally:
        for tracker in trackers:
            tracker.finish()
