"""Training checkpoints: one safetensors file each, so a save is atomic and needs no pickle."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.files import atomic, check_version

VERSION = 1
KEPT = 2


@dataclass
class TrainState:
    settings: dict[str, Any]  # may not change when the work continues
    draft: dict[str, Any] = field(default_factory=dict)  # its config.json
    data: list[str] = field(default_factory=list)  # the data folders, unless it is the run's own
    samples: int = 0
    step: int = 0
    steps: int | None = None  # the count to reach, once it is settled
    minutes: float | None = None  # the budget that settled it
    seconds: float = 0.0


def saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"))


def latest(folder: Path) -> tuple[Path, TrainState] | None:
    """The newest checkpoint that is whole."""
    for path in reversed(saved(folder)):
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
        except SafetensorError:
            note(f"Warning: {path} is damaged, so an earlier checkpoint is used.")
            continue
        check_version(json.loads(metadata.get("format_version", "null")), VERSION, path)
        return path, TrainState(**json.loads(metadata["state"]))
    if saved(folder):
        raise InputError(f"No checkpoint in {folder} is whole. Delete it to train from the start.")
    return None


def optimizer_states(
    model: nn.Module, optimizers: Sequence[Optimizer]
) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Each weight with its optimizer's state, under a name that survives any regrouping."""
    names = {weight: name for name, weight in model.named_parameters()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                yield f"optimizer/{names[weight]}/", weight, optimizer.state[weight]


def save(
    folder: Path, state: TrainState, model: nn.Module, optimizers: Sequence[Optimizer]
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for prefix, _, values in optimizer_states(model, optimizers):
        tensors |= {prefix + key: value for key, value in values.items()}
    path = folder / f"step-{state.step:09d}.safetensors"
    metadata = {"format_version": str(VERSION), "state": json.dumps(asdict(state))}
    with atomic(path) as scratch:
        save_file({k: v.contiguous().cpu() for k, v in tensors.items()}, scratch, metadata)
    for old in [each for each in saved(folder) if each <= path][:-KEPT]:
        old.unlink()


def restore(path: Path, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    tensors = load_file(path)

    def under(prefix: str) -> dict[str, Tensor]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    model.load_state_dict(under("model/"))
    for prefix, weight, values in optimizer_states(model, optimizers):
        for key, value in under(prefix).items():  # AdamW counts its steps on the CPU
            values[key] = value.to(weight.device if value.ndim else "cpu", copy=True)
