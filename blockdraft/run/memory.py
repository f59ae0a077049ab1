"""Memory per device and disk, from configs alone, so that what cannot fit is refused at once."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

from blockdraft import ranks
from blockdraft.config import DeviceSettings, Precision
from blockdraft.console import note
from blockdraft.data.features import GB
from blockdraft.draft.config import DraftConfig
from blockdraft.draft.network import Draft
from blockdraft.draft.roles import CODEBOOKS
from blockdraft.errors import InputError
from blockdraft.target import flash
from blockdraft.target.adapter import PREFILL_CHUNK
from blockdraft.target.loading import count_weights, default_device, load_shape, pick_dtype
from blockdraft.target.served import served_shape
from blockdraft.train.activations import FP32, activation_bytes, fullest_passes
from blockdraft.train.dry_run import FEWER_ACTIVATIONS
from blockdraft.train.launch import Launch
from blockdraft.train.state import Setup
from blockdraft.train.trainer import Execution

ADVICE = {
    "target": "launch more processes with --shard-target",
    "tables": "use a device with more memory",
    "context": "lower --max-length",
    "draft": "launch more processes under FSDP2, or lower --draft-layers",
    "activations": FEWER_ACTIVATIONS,
}


def draft_weights(config: DraftConfig) -> tuple[int, int]:
    """How many are trained, and how many the saved codebooks add."""
    with torch.device("meta"):
        draft = Draft(config)
    codebooks = sum(weight.numel() for weight in draft.parameters_with(*CODEBOOKS).values())
    return sum(weight.numel() for weight in draft.parameters()) - codebooks, codebooks


def device_bytes(settings: DeviceSettings) -> float:
    if settings.memory_gb is not None:
        return settings.memory_gb * GB
    if (device := default_device()).type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)  # a server may hold the rest
        return free + torch.cuda.memory_reserved(device)
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@dataclass
class Estimate:
    settings: DeviceSettings
    value_bytes: int
    memory: dict[str, float] = field(default_factory=dict)
    disk: float = 0.0
    device: torch.device = field(default_factory=default_device)

    @classmethod
    def of_target(
        cls, name: str, precision: Precision, settings: DeviceSettings, length: int
    ) -> "Estimate":
        """The target, with the KV cache of one sequence of this length."""
        shape = load_shape(name)
        weights = count_weights(name)
        if settings.shard_target:  # the embedding and head are not sharded, nor the layer in use
            tables = min(weights, 2 * shape.vocab_size * shape.hidden_size)
            weights = tables + int((weights - tables) * (1 / ranks.count() + 1 / shape.layers))
        context = length * shape.cached_values
        device = default_device()
        dtype = pick_dtype(precision, device)
        if not flash.has_kernel(device, dtype):  # a prefill's mask
            chunk = min(length, PREFILL_CHUNK[device.type])
            context += length * chunk * shape.heads // shape.kv_heads
        size = dtype.itemsize
        return cls(settings, size, {"target": weights * size, "context": context * size})

    @classmethod
    def of_served_target(
        cls, name: str, precision: Precision, settings: DeviceSettings
    ) -> "Estimate":
        """Its embedding and its head."""
        shape = served_shape(name)
        size = pick_dtype(precision, default_device()).itemsize
        return cls(settings, size, {"tables": 2 * shape.vocab_size * shape.hidden_size * size})

    def add_training(
        self, setup: Setup, execution: Execution, length: int, checkpoints: int
    ) -> None:
        """With sequences of up to this length, and this many more checkpoints."""
        self._add_draft(setup, execution.launch, checkpoints)
        passes = fullest_passes(setup, execution, length)
        activations = max(
            activation_bytes(setup, execution, self.value_bytes, each, self.device)
            for each in passes
        )
        # The target's pass ends before the draft's begins.
        if activations > self.memory.get("context", 0):
            self.memory |= {"context": 0, "activations": activations}

    def _add_draft(self, setup: Setup, launch: Launch, checkpoints: int) -> None:
        """Weights, gradients and momentum, each in fp32."""
        config = setup.config
        trained, codebooks = draft_weights(config)
        if setup.recipe.feature_loss:
            trained += config.hidden_size**2
        sharded_copies = len(launch.sharded)
        full_copies = 3 - sharded_copies
        if launch.zero:
            sharded_copies += 3  # its master weights, and those that our optimizer steps
        self.memory["draft"] = FP32 * trained * (full_copies + sharded_copies / ranks.count())
        if self.device.type == "cpu":  # the copies that are saved in the background
            self.memory["draft"] += 3 * FP32 * trained
        # The shortlist's rows of the LM head, and of the codebooks' input.
        shortlist = min(setup.recipe.loss_vocabulary, config.vocab_size) * config.hidden_size
        self.memory["draft"] += self.value_bytes * shortlist * (2 if codebooks else 1)
        self.disk = 2 * FP32 * trained * checkpoints + self.value_bytes * (trained + codebooks)
        with torch.device("meta"):  # a published draft's own embedding and head
            frozen = sum(each.numel() for each in Draft(config).frozen_tensors().values())
        self.memory["draft"] += FP32 * frozen
        self.disk += frozen * (FP32 * checkpoints + self.value_bytes)
        if setup.init is not None:  # the first draft's codebooks are kept, unsharded
            self.memory["draft"] += FP32 * codebooks
            self.disk += FP32 * codebooks * checkpoints

    def check(self, folder: Path | None = None) -> None:
        needed = sum(self.memory.values())
        present = min(ranks.gather(device_bytes(self.settings)))
        parts = ", ".join(f"{name} {size / GB:.2g}" for name, size in self.memory.items() if size)
        summary = f"about {needed / GB:.3g} GB on each device ({parts})"
        if needed > present:
            largest = max(self.memory, key=self.memory.__getitem__)
            raise InputError(
                f"This needs {summary}, which has {present / GB:.3g} GB free (--memory-gb). "
                f"To fit, {ADVICE[largest]}."
            )
        if folder is not None and self.disk:
            free = ranks.on_main(lambda: shutil.disk_usage(folder).free)
            summary += f" and {self.disk / GB:.2g} GB of disk"
            if self.disk > free:
                raise InputError(
                    f"Checkpoints need about {self.disk / GB:.3g} GB, and the disk of {folder} has "
                    f"{free / GB:.3g} GB free. Make room, or lower --keep-checkpoints."
                )
        note(f"Estimate: {summary}.")
