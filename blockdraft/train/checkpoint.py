"""Training checkpoints: one safetensors file each, so a save is atomic and needs no pickle.

Tensors are stored whole, so any back end and any number of ranks can continue. The schedule, the
anchors and the place in the data follow from the seed and the step, which is all the random state.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.optim import Optimizer

from blockdraft import ranks
from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.files import atomic, check_version
from blockdraft.train.sharding import full_tensor, split_like
from blockdraft.train.student import Student

VERSION = 1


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
    best: float | None = None  # the validation acceptance length of `draft/`
    best_step: int = 0
    names: list[str] = field(default_factory=list)  # of the domains, one for each data folder
    lengths: list[float | None] = field(default_factory=list)  # `best`, for each domain
    before: list[float | None] = field(default_factory=list)  # the same for the draft of --init

    def domains(self) -> dict[str, dict[str, float | None]]:
        """Each domain's acceptance length in validation."""
        rows = zip_longest(self.names, self.before, self.lengths)
        return {name: {"before": before, "after": after} for name, before, after in rows}


def saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"))


def latest(folder: Path) -> tuple[Path, TrainState] | None:
    """The newest checkpoint that is whole, as the main rank sees it."""
    return ranks.on_main(lambda: newest_whole(folder))


def newest_whole(folder: Path) -> tuple[Path, TrainState] | None:
    for path in reversed(saved(folder)):
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
        except SafetensorError:
            note(f"Warning: {path} is damaged, so the checkpoint before it is used.")
            continue
        check_version(json.loads(metadata.get("format_version", "null")), VERSION, path)
        return path, TrainState(**json.loads(metadata["state"]))
    if saved(folder):
        raise InputError(f"No checkpoint in {folder} is whole. Delete it to train from the start.")
    return None


def optimizer_states(
    weights: dict[str, Tensor], optimizers: Sequence[Optimizer]
) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Each weight with its optimizer's state, under a name that survives any regrouping."""
    names = {id(weight): name for name, weight in weights.items()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                yield f"optimizer/{names[id(weight)]}/", weight, optimizer.state[weight]


def on_main(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors in the main rank's host memory, gathered one at a time. Empty elsewhere."""
    wholes = ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.contiguous().cpu() for name, tensor in wholes if ranks.rank() == 0}


def contents(
    model: Student, weights: dict[str, Tensor], optimizers: Sequence[Optimizer]
) -> dict[str, Tensor]:
    own = weights | model.aids()
    tensors = {f"model/{name}": tensor for name, tensor in own.items()}
    for prefix, _, values in optimizer_states(weights, optimizers):
        tensors |= {prefix + key: value for key, value in sorted(values.items())}
    return on_main(tensors)


def save(folder: Path, state: TrainState, tensors: dict[str, Tensor], keep: int) -> None:
    path = folder / f"step-{state.step:09d}.safetensors"
    metadata = {"format_version": str(VERSION), "state": json.dumps(asdict(state))}
    with atomic(path) as scratch:
        save_file(tensors, scratch, metadata)
    for old in [each for each in saved(folder) if each <= path][:-keep]:
        old.unlink()


def read(path: Path, prefix: str) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        names = [name for name in file.offset_keys() if name.startswith(prefix)]
        return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


def restore_optimizers(
    path: Path, weights: dict[str, Tensor], optimizers: Sequence[Optimizer]
) -> None:
    for prefix, weight, values in optimizer_states(weights, optimizers):
        for key, value in read(path, prefix).items():  # AdamW counts its steps on the CPU
            values[key] = split_like(value, weight) if value.ndim else value.clone()
