"""The target's features for a sample: from a cache on disk, or from the target itself."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from blockdraft import ranks
from blockdraft.config import FeatureSettings
from blockdraft.console import note
from blockdraft.data.shards import Sample
from blockdraft.devices import send
from blockdraft.errors import InputError
from blockdraft.files import atomic, digest, tensor_checksum
from blockdraft.target.adapter import Target
from blockdraft.target.trace import TOP_TOKENS, Trace, traces

VERSION = 1
GB = 10**9
SPARE_DISK = GB

Wanted = tuple[Sample, Tensor]  # with the sorted positions at which logits are needed


class Features:
    """A file is named for all that decides its content, so a stale one is never found.

    The first folder is written, within --cache-gb. The others are other runs' and only read.
    """

    def __init__(
        self,
        target: Target,
        taps: tuple[int, ...],
        folders: Sequence[Path],
        settings: FeatureSettings,
    ) -> None:
        self.target = target
        self.taps = taps
        self.folders = folders
        self.settings = settings
        on_cpu = target.device.type == "cpu"
        self.cached = settings.features == "cache" or (settings.features == "auto" and on_cpu)
        self.available = room_in(folders[0], settings.cache_gb) if folders else 0
        self.remaining_bytes = self.available // ranks.count()  # of this rank's share
        self.is_filling = self.cached and self.remaining_bytes > 0

    def size(self, tokens: int) -> int:
        """The most bytes that this many tokens take."""
        return tokens * (2 * len(self.taps) * self.target.shape.hidden_size + 12 * TOP_TOKENS)

    def check_room(self, tokens: int) -> None:
        """Refuse a cache that was asked for and cannot hold this many more tokens."""
        if self.settings.features == "cache" and self.size(tokens) > self.available:
            raise InputError(
                f"The feature cache needs about {self.size(tokens) / GB:.3g} GB more, and "
                f"{self.available / GB:.3g} GB is left on the disk and within --cache-gb. "
                "Make room, or use --features live."
            )

    def find(self, sample: Sample) -> Path | None:
        name = self._name(sample)
        return next((folder / name for folder in self.folders if (folder / name).exists()), None)

    def admit(self, sample: Sample) -> bool:
        """Whether to store it. The first sample that does not fit ends the filling."""
        if self.is_filling and self.size(len(sample.ids)) > self.remaining_bytes:
            note("The feature cache is full, so the target runs live for the rest (--cache-gb).")
            self.is_filling = False
        return self.is_filling

    def put(self, sample: Sample, trace: Trace) -> Path:
        """Store the features of all tokens but the last, and the logits that predict the answer."""
        path = self.folders[0] / self._name(sample)
        is_new = not path.exists()  # a chunk that was killed may have written and counted it
        tensors = {
            "features": trace.features.cpu(),
            "top_ids": trace.top_ids.cpu(),
            "top_logits": trace.top_logits.cpu(),
        }
        metadata = {"format_version": str(VERSION), "checksum": tensor_checksum(tensors)}
        with atomic(path) as scratch:
            save_file(tensors, scratch, metadata)
        if is_new:
            self.remaining_bytes -= path.stat().st_size
        return path

    def fill(self, sample: Sample) -> Path | None:
        """The sample's file, which is written first if it is missing and there is room."""
        path = self.find(sample) if self.cached else None
        if path is None and self.admit(sample):
            positions = torch.arange(sample.start - 1, len(sample.ids) - 1)
            path = self.put(sample, traces(self.target, [(sample.ids, positions)], self.taps)[0])
        return path

    def ahead(
        self, upcoming: Iterable[Wanted], is_stopping: Callable[[], bool] = lambda: False
    ) -> AbstractContextManager[None]:
        """Within this block, `get` will be asked for these, in order. Only a server gains by it.

        A long wait for it ends once `is_stopping`.
        """
        return nullcontext()

    def get(self, wanted: Sequence[Wanted]) -> list[Trace]:
        """For each sample and its sorted positions: features up to the last, and logits at each."""
        found = [(sample, positions, self.fill(sample)) for sample, positions in wanted]
        missing = [(sample.ids, positions) for sample, positions, path in found if path is None]
        live = iter(traces(self.target, missing, self.taps))
        return [
            self._read(sample, positions, path) if path else next(live)
            for sample, positions, path in found
        ]

    def _read(self, sample: Sample, positions: Tensor, path: Path) -> Trace:
        trace = read_trace(path)
        if trace is None:
            raise InputError(f"{path} is damaged. Delete it, and it is made again.")
        return self._part(trace, sample, positions)

    def _part(self, trace: Trace, sample: Sample, positions: Tensor) -> Trace:
        """Of a sample's whole trace, what `get` returns."""
        kept = positions - (sample.start - 1)
        device = self.target.device
        return Trace(
            send(trace.features[: positions[-1] + 1], device),
            send(trace.top_ids[kept], device),
            send(trace.top_logits[kept], device),
        )

    def _name(self, sample: Sample) -> str:
        maker = VERSION, self.target.identity.digest, str(self.target.dtype), self.taps
        return f"{digest(maker, sample.ids.tolist(), sample.start)}.safetensors"


def room_in(folder: Path, most_gb: float) -> int:
    """The bytes that a cache may still take."""
    used = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    existing = next(path for path in folder.resolve().parents if path.exists())
    free = shutil.disk_usage(existing).free - SPARE_DISK
    return max(0, min(int(most_gb * GB) - used, free))


def read_trace(path: Path) -> Trace | None:
    """None if the file is damaged. The checksum is optional."""
    try:
        with safe_open(path, "pt") as file:
            checksum = (file.metadata() or {}).get("checksum")
            tensors = {key: file.get_tensor(key) for key in ("features", "top_ids", "top_logits")}
    except SafetensorError:
        return None
    if checksum is not None and checksum != tensor_checksum(tensors):
        return None
    return Trace(tensors["features"], tensors["top_ids"], tensors["top_logits"])
