"""Saves a run's checkpoints and its best draft, so that training waits only for a copy of them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from blockdraft import ranks
from blockdraft.config import CheckpointLayout
from blockdraft.data.features import GB
from blockdraft.files import remove_scratch
from blockdraft.formats.card import Card
from blockdraft.formats.dflash import Origin
from blockdraft.run.folder import RunFolder
from blockdraft.train import checkpoint
from blockdraft.train.background import Background, Snapshot
from blockdraft.train.parts import Part
from blockdraft.train.state import TrainState
from blockdraft.train.student import Student

LARGE = 1 * GB  # a smaller checkpoint is quick to gather, and handier as one file
MEMORY_SHARE = 0.5  # of a host's free memory, that a checkpoint's copy may take


@dataclass(frozen=True)
class SavePlan:
    is_sharded: bool = False
    in_background: bool = True

    @classmethod
    def of(cls, weights: dict[str, Tensor], layout: CheckpointLayout) -> "SavePlan":
        """For the weights that the optimizers step, on these hosts. All ranks call it."""
        size = 2 * sum(weight.numel() * weight.element_size() for weight in weights.values())
        has_shards = any(isinstance(weight, DTensor) for weight in weights.values())
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        hosts = ranks.gather((psutil.virtual_memory().available, neighbours))
        return cls.choose(layout, size, has_shards, hosts)

    @classmethod
    def choose(
        cls, layout: CheckpointLayout, size: float, has_shards: bool, hosts: list[tuple[int, int]]
    ) -> "SavePlan":
        """`hosts` has, for each rank, its host's free bytes and the count of ranks there."""
        fits_on_main = size <= MEMORY_SHARE * hosts[0][0]
        is_sharded = layout == "sharded"
        if layout == "auto" and len(hosts) > 1:
            is_sharded = not fits_on_main or (has_shards and size >= LARGE)
        if not is_sharded:
            return cls(False, fits_on_main)
        part = size / len(hosts)
        return cls(True, all(part * count <= MEMORY_SHARE * free for free, count in hosts))


class Saver:
    """All ranks call each method but `close`. A write that fails is raised on all."""

    def __init__(self, folder: RunFolder, plan: SavePlan, keep: int) -> None:
        self.folder = folder
        self.plan = plan
        self.keep = keep
        self.background = Background()
        self.snapshot = Snapshot()
        self.is_writing_checkpoint = False

    def save_draft(
        self, student: Student, weights: dict[str, Tensor], origin: Origin, card: Card
    ) -> None:
        """It is folded here, since that needs the device."""
        self.wait()
        if any(isinstance(weight, DTensor) for weight in weights.values()):
            weights = checkpoint.gather_on_main(weights)
        draft = None
        if ranks.rank() == 0:
            draft = student.folded({name: weight.detach() for name, weight in weights.items()})
            copies = {}
            for name, tensor in draft.state_dict().items():
                dtype = student.target.dtype if tensor.is_floating_point() else tensor.dtype
                copies[name] = self._on_host(f"draft/{name}", tensor, dtype)
            draft.load_state_dict(copies, assign=True)

        def write() -> None:
            assert draft is not None
            self.folder.save_draft(draft, origin, card)

        self.background.on_main(write)
        if not self.plan.in_background:
            self.wait()

    def save_checkpoint(self, state: TrainState, tensors: dict[str, Tensor]) -> None:
        """It is written after a draft that is under way, which its state may call the best."""
        if self.is_writing_checkpoint:  # from the buffers that this one needs
            self.wait()
        self.is_writing_checkpoint = True
        state = replace(state)
        if self.plan.is_sharded:
            self._save_parts(state, tensors)
        else:
            self._save_file(state, tensors)
        if not self.plan.in_background:
            self.wait()

    def poll(self) -> None:
        """Call it between steps: it notices failures, and completes a sharded checkpoint."""
        with self._cleaning_up():
            self.background.poll()

    def wait(self) -> None:
        """Until all that was saved is on disk."""
        with self._cleaning_up():
            self.background.wait()
        self.is_writing_checkpoint = False

    def close(self) -> None:
        self.background.close()

    def _save_file(self, state: TrainState, tensors: dict[str, Tensor]) -> None:
        copies = {}
        for name, tensor in tensors.items():
            full = ranks.full_tensor(tensor.detach())
            if ranks.rank() == 0:
                copies[name] = self._on_host(name, full, full.dtype)
        self.background.on_main(partial(self.folder.save_checkpoint, state, copies, self.keep))

    def _save_parts(self, state: TrainState, tensors: dict[str, Tensor]) -> None:
        folder = self.folder
        scratch = ranks.on_main(
            lambda: checkpoint.scratch_for_parts(folder.checkpoints, state.step)
        )
        part = Part.of(tensors)
        copies = {name: self._on_host(name, each, each.dtype) for name, each in part.pieces.items()}
        self.background.on_each(
            partial(replace(part, pieces=copies).write, scratch, ranks.rank()),
            then=partial(folder.save_sharded_checkpoint, scratch, state, keep=self.keep),
        )

    def _on_host(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self.plan.in_background:
            return self.snapshot.copy(name, tensor, dtype)
        return tensor.to("cpu", dtype).contiguous()

    @contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        try:
            with naming_last_checkpoint(self.folder):
                yield
        except OSError:  # every rank's writes have ended, and their parts only fill the disk
            if ranks.rank() == 0:
                remove_scratch(self.folder.checkpoints)
            raise


@contextmanager
def naming_last_checkpoint(folder: RunFolder) -> Iterator[None]:
    """Tell the user, if a write fails, what the run can continue from."""
    try:
        yield
    except OSError as error:
        earlier = checkpoint.saved(folder.checkpoints)
        rest = f"{earlier[-1]} is still usable" if earlier else "No checkpoint was saved yet"
        raise OSError(f"{error}. {rest}") from error
