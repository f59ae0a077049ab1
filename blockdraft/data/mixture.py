"""Domains of prepared data, and the order in which training draws from them."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from blockdraft.data.shards import Sample

PERIOD = 1000  # draws after which the turns of the domains repeat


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
