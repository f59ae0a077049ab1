"""What share of training and of validation each source gets, and within it the newest traffic."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from blockdraft.data.domains import Domain, HeldOut, Mixture, all_samples
from blockdraft.data.shards import Sample, Samples

VALIDATED = 64  # answers of each domain, and as many of its newest
# So that a few answers are not overfit, none is drawn over this many times as often as the mean.
MOST_REPEATS = 4
NEW_SHARE = 1 / 3  # of a source's draws. With half, the draft forgot more and learned little more.


@dataclass(frozen=True)
class Part:
    """The answers of one source: those that are new in this round, or the others."""

    domain: int  # its index
    source: str | None
    is_new: bool
    samples: Samples
    share: float


@dataclass(frozen=True)
class Shares:
    domains: list[Domain]
    mix: list[float] | None = None
    is_fair: bool = False  # without `mix`: sources share equally, and else their answers do
    first_new: list[int] | None = None  # in a later round, each domain's first new shard

    def mixture(self) -> Mixture:
        if self.mix is None and not self.is_fair and not self.first_new:
            return Mixture([all_samples(self.domains)])
        parts = self.parts()
        return Mixture([part.samples for part in parts], [part.share for part in parts])

    def parts(self) -> list[Part]:
        sources = [
            (index, source, old, new)
            for index in range(len(self.domains))
            for source, (old, new) in self._sources(index).items()
        ]
        weights = [float(len(old) + len(new)) for _, _, old, new in sources]
        if self.mix is not None:
            weights = self.mix
        elif self.is_fair:
            weights = fair_shares(weights)

        parts = []
        for (index, source, old, new), weight in zip(sources, weights, strict=True):
            # The old answers count as one round's, or their weight would grow with every round.
            earlier_rounds = max(1, len(self.domains[index].manifest.rounds) - 1)
            new_share = share_of_new(len(old) / earlier_rounds, len(new))
            share = weight / sum(weights)
            parts.append(Part(index, source, False, old, share * (1 - new_share)))
            parts.append(Part(index, source, True, new, share * new_share))
        return [part for part in parts if len(part.samples)]

    def validation_sets(self) -> list[HeldOut]:
        """One for each domain, and after those one for each domain in `grown`."""
        parts = self.parts()
        wanted = [(index, False) for index in range(len(self.domains))]
        wanted += [(index, True) for index in self.grown]
        sets = []
        for index, is_new in wanted:
            held_out = self._samples(index, is_new, held_out=True)
            # The first answers are a fair sample of one round, but not of several.
            chosen = spread(held_out) if self.first_new else list(islice(held_out, VALIDATED))
            weight = sum(p.share for p in parts if (p.domain, p.is_new) == (index, is_new))
            sets.append(HeldOut(chosen if weight else [], weight))
        return sets

    @property
    def grown(self) -> list[int]:
        """The domains that have new answers."""
        firsts = enumerate(self.first_new or [])
        return [index for index, first in firsts if first < len(self.domains[index].shards)]

    def describe(self, names: list[str]) -> str:
        """`names` are the domains'."""
        texts = []
        for part in self.parts():
            kind = "new answers" if part.is_new else "answers"
            name = part.source or names[part.domain]
            texts.append(f"{name} {part.share:.0%} ({len(part.samples):,} {kind})")
        return ", ".join(texts)

    def _samples(self, index: int, is_new: bool, held_out: bool = False) -> Samples:
        shards = self.domains[index].shards
        first = self.first_new[index] if self.first_new else len(shards)
        return Samples(shards[first:] if is_new else shards[:first], held_out)

    def _sources(self, index: int) -> dict[str | None, tuple[Samples, Samples]]:
        """A domain's old and new answers. A weight of `mix` is for the domain as a whole."""
        old = self._samples(index, is_new=False)
        new = self._samples(index, is_new=True)
        if self.mix is not None or not self.is_fair:
            return {None: (old, new)}
        olds = old.by_source()
        news = new.by_source()
        none = Samples([])
        return {source: (olds.get(source, none), news.get(source, none)) for source in olds | news}


def fair_shares(sizes: list[float]) -> list[float]:
    """Equal shares, but none over MOST_REPEATS times its size's. The others take what is left."""
    shares = [0.0] * len(sizes)
    left = 1.0
    smallest_first = sorted(range(len(sizes)), key=sizes.__getitem__)
    for done, index in enumerate(smallest_first):
        shares[index] = min(left / (len(sizes) - done), MOST_REPEATS * sizes[index] / sum(sizes))
        left -= shares[index]
    return shares


def share_of_new(old: float, new: float) -> float:
    """NEW_SHARE, unless that is over MOST_REPEATS times either side's share by size."""
    most = MOST_REPEATS * new / (old + new)
    least = 1 - MOST_REPEATS * old / (old + new)
    return max(least, min(NEW_SHARE, most))


def spread(samples: Samples) -> list[Sample]:
    indices = np.linspace(0, len(samples) - 1, min(VALIDATED, len(samples)))
    return [samples[int(index)] for index in indices.round()]
