"""Served answers as a run folder's shards, of which the oldest go when they take too much disk.

The manifest lists the newest shard first, and a shard holds its newest answer first. That shard is
open: each answer replaces its file, and it gets its checksum once it is full.
"""

import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path

from blockdraft.data.prepare import tally
from blockdraft.data.shards import Manifest, Sample, Samples, write_shard
from blockdraft.files import file_checksum

SHARD_ANSWERS = 128
SHARD_BYTES = 2**20
FEWEST_SHARDS = 4  # that a small budget is divided into
MOST_SHARDS = 1000
SHARD_NAMES = "shard-" + "[0-9]" * 9 + "-0.arrow"  # as a glob pattern
LEARNABLE = "learnable_tokens"  # among the counts: of all training answers that ever had features


def samples_in(path: Path) -> list[Sample]:
    """The newest first, among those that train and then among the others."""
    return [*Samples([path]), *Samples([path], held_out=True)]


class ShardLog:
    """One thread appends, and any may read."""

    def __init__(self, folder: Path, manifest: Manifest, most_bytes: float) -> None:
        self.folder = folder
        self.manifest = manifest  # never changed in place, so that a reader may keep it
        self.most_bytes = most_bytes
        self.deleting = threading.Lock()
        self.open_shard: list[Sample] = []
        if manifest.shards and manifest.shards[0] not in manifest.checksums:
            self.open_shard = samples_in(folder / manifest.shards[0])
        self._save(manifest)
        for path in folder.glob(SHARD_NAMES):
            if path.name not in self.manifest.shards:  # a kill came between it and the manifest
                path.unlink()

    @property
    def learnable_tokens(self) -> int:
        return self.manifest.counts.get(LEARNABLE, 0)

    def samples(self, held_out: bool = False) -> Samples:
        """The newest first."""
        with self.deleting:
            return Samples([self.folder / name for name in self.manifest.shards], held_out)

    def append(self, sample: Sample, has_features: bool) -> None:
        """Once it returns, a kill no longer loses the answer."""
        manifest = self.manifest
        shards = manifest.shards
        if not self.open_shard:
            shards = [f"shard-{manifest.cursor:09d}-0.arrow", *shards]
        path = self.folder / shards[0]
        samples = [sample, *self.open_shard]
        write_shard(path, samples)

        added = tally([sample])
        added[LEARNABLE] = added["training_tokens"] if has_features else 0
        counts = Counter(manifest.counts)
        counts.update(added)
        checksums = dict(manifest.checksums)
        full_size = min(SHARD_BYTES, self.most_bytes / FEWEST_SHARDS)
        is_full = len(samples) >= SHARD_ANSWERS or path.stat().st_size >= full_size
        if is_full:
            checksums[path.name] = file_checksum(path)
        grown = replace(manifest, shards=shards, checksums=checksums, counts=dict(counts))
        self._save(replace(grown, cursor=manifest.cursor + 1))
        self.open_shard = [] if is_full else samples

    def _save(self, manifest: Manifest) -> None:
        kept = self._fitting(manifest.shards)
        dropped = [self.folder / name for name in manifest.shards[len(kept) :]]
        counts = dict(manifest.counts)
        for path in dropped:
            for name, count in tally(samples_in(path)).items():
                counts[name] = max(0, counts[name] - count)  # a kill may have left one uncounted
        checksums = {name: manifest.checksums[name] for name in kept if name in manifest.checksums}
        manifest = replace(manifest, shards=kept, checksums=checksums, counts=counts)
        manifest.save(self.folder)
        with self.deleting:
            self.manifest = manifest
            for path in dropped:
                path.unlink()

    def _fitting(self, shards: list[str]) -> list[str]:
        """The newest that the budget holds, and at least one."""
        size = 0
        for count, name in enumerate(shards):
            size += (self.folder / name).stat().st_size
            if count and (size > self.most_bytes or count == MOST_SHARDS):
                return shards[:count]
        return shards
