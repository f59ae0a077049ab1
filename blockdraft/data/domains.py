"""The prepared data that a run trains on: a folder for each domain, and the order of drawing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockdraft.data.shards import MANIFEST, Manifest, Sample, Samples
from blockdraft.errors import InputError
from blockdraft.files import digest, has_keys
from blockdraft.target.identity import Identity

PERIOD = 1000  # draws after which the turns of the domains repeat


class HeldOut(NamedTuple):
    samples: list[Sample]
    weight: float  # in the mean over the domains


@dataclass(frozen=True)
class Domain:
    folder: Path
    manifest: Manifest

    @classmethod
    def find(cls, name: str | Path) -> "Domain | None":
        """A run folder's `data/`, or that folder named directly. Any other manifest, such as a web
        application's, is passed over."""
        path = Path(name).expanduser()
        for folder in (path, path / "data"):
            if has_keys(folder / MANIFEST, "origin", "shards"):
                return cls(folder.resolve(), Manifest.load(folder))
        return None

    @classmethod
    def open(cls, name: str | Path) -> "Domain":
        if found := cls.find(name):
            return found
        path = Path(name).expanduser()
        for folder in (path / "data", path):
            if (folder / MANIFEST).exists():
                Manifest.load(folder)  # to say what is wrong with it
        raise InputError(
            f"{name} holds no prepared data. Run `blockdraft prepare` first, "
            "or name a prepared run folder with --data."
        )

    @property
    def digest(self) -> str:
        """It stays the same when the data only grows."""
        return digest(self.manifest.origin.target.digest, self.manifest.settings)

    @property
    def shards(self) -> list[Path]:
        return [self.folder / name for name in self.manifest.shards]

    def samples(self, held_out: bool = False) -> Samples:
        return Samples(self.shards, held_out)

    def newest_first(self, held_out: bool = False) -> Samples:
        """By round. Each is stored shuffled, so the first answers are a fair sample of the last."""
        starts = [0, *(each.shards for each in self.manifest.rounds[1:]), len(self.shards)]
        by_round = [self.shards[start:end] for start, end in pairwise(starts)]
        return Samples([shard for shards in reversed(by_round) for shard in shards], held_out)

    def check_trainable(self, target: Identity) -> None:
        if not self.manifest.counts.get("training_tokens"):
            raise InputError(f"{self.folder} has nothing to train on. Prepare more data.")
        maker = self.manifest.origin.target
        if maker.digest != target.digest:
            raise InputError(
                f"{self.folder} was prepared with other weights ({maker.name}) than "
                f"{target.name} has. Name that model with --target, or prepare again."
            )


@lru_cache(maxsize=64)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Mixture:
    """Domains take turns by weight, evenly spread. Each runs through epochs of its own."""

    def __init__(self, domains: Sequence[Sequence[Sample]], weights: Sequence[float] = (1,)):
        self.domains = domains
        shares = np.array(weights) / max(weights)
        self.quotas = np.ceil(PERIOD * shares / shares.sum()).astype(int).clip(min=1).tolist()
        # Each turn has its time within a period, its domain, and its number in that domain.
        self.turns = sorted(
            ((turn + 0.5) / quota, domain, turn)
            for domain, quota in enumerate(self.quotas)
            for turn in range(quota)
        )

    def at(self, seed: int, place: int) -> Sample:
        period, offset = divmod(place, len(self.turns))
        _, domain, turn = self.turns[offset]
        samples = self.domains[domain]
        epoch, index = divmod(period * self.quotas[domain] + turn, len(samples))
        return samples[int(epoch_order(seed, epoch, len(samples))[index])]


def all_samples(domains: list[Domain]) -> Samples:
    """Those that train."""
    return Samples([shard for domain in domains for shard in domain.shards])
