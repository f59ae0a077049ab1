"""A feature cache for the newest answers: within its budget, the oldest make room for new ones."""

import shutil
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from blockdraft.config import FeatureSettings
from blockdraft.data.features import SPARE_DISK, Features, Wanted, read_trace
from blockdraft.data.shards import Sample
from blockdraft.target.adapter import Target
from blockdraft.target.trace import Trace

FEWEST_ANSWERS = 64  # of an answer's size must fit the budget, so that some are held out
FILE_NAMES = "[0-9a-f]" * 24 + ".safetensors"  # as a glob pattern
HEADER_BYTES = 512  # the most that a file takes beside its tensors


class FeaturesGone(Exception):
    """They have made room for newer ones, or were damaged."""


class Entry(NamedTuple):
    sample: Sample
    path: Path
    size: int  # in bytes


class RecentFeatures(Features):
    """It never runs the target, which is the engine's. One thread adds, and any may read."""

    def __init__(
        self,
        target: Target,
        taps: tuple[int, ...],
        folder: Path,
        most_bytes: float,
        reserved_bytes: float = 0,
    ) -> None:
        """It leaves `reserved_bytes` of the disk free for checkpoints."""
        super().__init__(target, taps, [folder], FeatureSettings("cache"))
        self.folder = folder
        self.most_bytes = most_bytes
        self.spare_bytes = SPARE_DISK + reserved_bytes
        self.entries: deque[Entry] = deque()  # the newest first
        self.used_bytes = 0
        self.changing = threading.Lock()

    def adopt(self, sides: Iterable[Iterable[Sample]]) -> None:
        """Keep the files of these samples that the budget holds, and delete all others.

        Each side, such as the held-out one, has its newest sample first.
        """
        found = [entry for side in sides for entry in self._stored_among(side)]
        found.sort(key=lambda entry: entry.path.stat().st_mtime_ns, reverse=True)
        for entry in found:
            if self.used_bytes + entry.size > self.most_bytes:
                break
            self.entries.append(entry)
            self.used_bytes += entry.size
        for path in set(self.folder.glob(FILE_NAMES)) - {entry.path for entry in self.entries}:
            path.unlink()

    def samples(self, held_out: bool = False) -> list[Sample]:
        """Those that have features, the newest first."""
        with self.changing:
            entries = [each for each in self.entries if each.sample.held_out == held_out]
        return [each.sample for each in entries if each.path.exists()]

    def takes(self, tokens: int) -> bool:
        """Whether a sample of this length is short enough."""
        return self._file_size(tokens) * FEWEST_ANSWERS <= self.most_bytes

    def add(self, sample: Sample, trace: Trace) -> bool:
        """For a sample that it `takes`. False if the disk has no room for it."""
        size = self._file_size(len(sample.ids))
        free = shutil.disk_usage(self.folder.parent).free - self.spare_bytes
        room = min(self.most_bytes - self.used_bytes, free)
        if size > room + self.used_bytes:
            return False
        while room < size:
            with self.changing:
                oldest = self.entries.pop()
            oldest.path.unlink(missing_ok=True)
            self.used_bytes -= oldest.size
            room += oldest.size
        path = self.put(sample, trace)
        with self.changing:
            self.entries.appendleft(Entry(sample, path, size))
        self.used_bytes += size
        return True

    def get(self, wanted: Sequence[Wanted]) -> list[Trace]:
        return [self._read(sample, at, self.folder / self._name(sample)) for sample, at in wanted]

    def _read(self, sample: Sample, positions: Tensor, path: Path) -> Trace:
        try:
            trace = read_trace(path)
        except FileNotFoundError as error:
            raise FeaturesGone from error
        if trace is None:
            path.unlink(missing_ok=True)
            raise FeaturesGone
        return self._part(trace, sample, positions)

    def _stored_among(self, samples: Iterable[Sample]) -> Iterable[Entry]:
        """Older answers than the budget could hold are not looked for."""
        total = 0
        seen = set()
        for sample in samples:
            if not self.takes(len(sample.ids)):
                continue
            size = self._file_size(len(sample.ids))
            total += size
            if total > self.most_bytes:
                return
            if (path := self.find(sample)) and path not in seen:
                seen.add(path)
                yield Entry(sample, path, size)

    def _file_size(self, tokens: int) -> int:
        return self.size(tokens) + HEADER_BYTES
