"""Training checkpoints: one safetensors file each, so a save is atomic and needs no pickle.

Tensors are stored unsharded, so any back end and any number of ranks can continue. The schedule,
the anchors and the place in the data follow from the seed and the step: there is no random state.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import Optimizer

from blockdraft import ranks
from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.files import atomic, check_version, tensor_checksum
from blockdraft.ranks import full_tensor, split_like
from blockdraft.train.state import TrainState
from blockdraft.train.student import Student

VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: TrainState

    def restore_student(self, student: Student) -> None:
        student.restore(self._tensors("model/"))

    def restore_optimizers(
        self, weights: dict[str, Tensor], optimizers: Sequence[Optimizer]
    ) -> None:
        for prefix, weight, values in optimizer_states(weights, optimizers):
            for key, value in self._tensors(prefix).items():  # AdamW counts its steps on the CPU
                values[key] = split_like(value, weight) if value.ndim else value.clone()

    def _tensors(self, prefix: str) -> dict[str, Tensor]:
        with safe_open(self.path, "pt") as file:
            names = [name for name in file.offset_keys() if name.startswith(prefix)]
            return {name.removeprefix(prefix): file.get_tensor(name) for name in names}


def saved(folder: Path) -> list[Path]:
    """A copy that the user keeps here under another name is none of ours."""
    return sorted(folder.glob(f"step-{'[0-9]' * 9}.safetensors"))


def newest(folder: Path, verify: bool = True) -> Checkpoint | None:
    """The newest that is not damaged. Without `verify`, its tensors are not read."""
    paths = saved(folder)
    for path in reversed(paths):
        if (found := read(path, verify)) is not None:
            return found
        note(f"Warning: {path} is damaged, so the checkpoint before it is used.")
    if paths:
        raise InputError(
            f"No checkpoint in {folder} is intact. To train from the start, "
            "move that folder and the draft beside it away."
        )
    return None


def read(path: Path, verify: bool) -> Checkpoint | None:
    """None if it is damaged."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        check_version(json.loads(metadata.get("format_version", "null")), VERSION, path)
        if verify and not is_sound(load_file(path), metadata):
            return None
        return Checkpoint(path, TrainState.from_json(json.loads(metadata["state"]), path))
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError):
        return None


def is_sound(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bool:
    if "checksum" in metadata:
        return tensor_checksum(tensors, metadata["state"]) == metadata["checksum"]
    return all(tensor.isfinite().all() for tensor in tensors.values())  # it has no checksum


def save(folder: Path, state: TrainState, tensors: dict[str, Tensor], keep: int) -> None:
    path = folder / f"step-{state.step:09d}.safetensors"
    text = json.dumps(state.to_json())
    checksum = tensor_checksum(tensors, text)
    with atomic(path) as scratch:
        save_file(
            tensors, scratch, {"format_version": str(VERSION), "state": text, "checksum": checksum}
        )
    for old in [each for each in saved(folder) if each <= path][:-keep]:
        old.unlink()


def contents(
    student: Student, weights: dict[str, Tensor], optimizers: Sequence[Optimizer]
) -> dict[str, Tensor]:
    """The tensors to save, as `gather_on_main` gives them."""
    tensors = {f"model/{name}": tensor for name, tensor in (weights | student.aids()).items()}
    for prefix, _, values in optimizer_states(weights, optimizers):
        tensors |= {prefix + key: value for key, value in sorted(values.items())}
    return gather_on_main(tensors)


def gather_on_main(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Full tensors in the main rank's host memory, and nothing elsewhere. All ranks call it."""
    gathered = {}
    for name, tensor in tensors.items():
        full = full_tensor(tensor.detach())
        if ranks.rank() == 0:
            gathered[name] = full.contiguous().cpu()
    return gathered


def optimizer_states(
    weights: dict[str, Tensor], optimizers: Sequence[Optimizer]
) -> Iterator[tuple[str, Tensor, dict[str, Tensor]]]:
    """Each weight with its optimizer's state, under a name that survives any regrouping."""
    names = {id(weight): name for name, weight in weights.items()}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                yield f"optimizer/{names[id(weight)]}/", weight, optimizer.state[weight]
