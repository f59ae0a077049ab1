"""Anchor batches. What a step trains on follows from the seed and the step, never the rank."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blockdraft import ranks
from blockdraft.data.domains import Mixture
from blockdraft.data.features import Features, Wanted
from blockdraft.data.shards import Sample
from blockdraft.devices import send
from blockdraft.draft.masks import Packing
from blockdraft.target.trace import Trace

TOKENS_PER_PASS = 16_384  # with padding; a longer sequence goes alone
NEAR_POSITIONS = 3  # before each anchor, which a sample of the context always holds


@dataclass(frozen=True)
class Anchored:
    """A sample with the anchors drawn for it. Guess k of a block is for token anchor + k."""

    sample: Sample
    anchors: Tensor  # [anchors], sorted
    context: Tensor | None = None  # the positions whose features the draft reads, if not all

    @classmethod
    def everywhere(cls, sample: Sample) -> "Anchored":
        """With an anchor at each token of the answer that has a successor."""
        return cls(sample, torch.arange(sample.start, len(sample.ids) - 1))

    @property
    def remaining(self) -> Tensor:
        """How many tokens of the answer follow each anchor."""
        return len(self.sample.ids) - 1 - self.anchors

    @property
    def context_length(self) -> int:
        """How many positions' features the draft reads."""
        if self.context is not None:
            return len(self.context)
        return int(self.anchors[-1]) if len(self.anchors) else 0

    def logit_positions(self, guesses: int) -> tuple[Tensor, Tensor]:
        """The position before each guess, where the target's logits predict it, and whether the
        guess lies in the answer. [anchors, guesses] each"""
        positions = self.anchors[:, None] + torch.arange(guesses)
        last = len(self.sample.ids) - 2
        return positions.clamp(max=last), positions <= last


class Batch(NamedTuple):
    features: Tensor  # [batch, length, taps * hidden]
    positions: Tensor  # [batch, length]: of the features, and -1 for padding
    anchors: Tensor  # [batch, anchors]: their positions
    remaining: Tensor  # [batch, anchors]: tokens of the answer after each, and 0 for padding
    previous: Tensor  # [batch, anchors, guesses]: the answer's token before each guess
    trained: Tensor  # [batch, anchors, guesses]: false for padding and past the answer's end
    top_ids: Tensor  # [batch, anchors, guesses, top]: the target's likeliest tokens
    top_logits: Tensor  # [batch, anchors, guesses, top]
    future: Tensor  # [batch, anchors, guesses, channels]: features from where those logits are
    packing: Packing | None = None  # if a row holds several sequences

    @classmethod
    def from_tensors(cls, tensors: Sequence[Tensor], packing: Packing | None = None) -> "Batch":
        return cls._make([*tensors, packing])

    @classmethod
    def of(cls, item: Anchored, trace: Trace, future_channels: int = 0) -> "Batch":
        """One sample's tensors, without the batch axis. `stack` adds it.

        The trace has features from position 0 on, and logits by anchor and guess. `future` takes
        this many of the features' last channels.
        """
        features, top_ids, top_logits = trace
        positions, trained = item.logit_positions(guesses=top_ids.shape[1])
        previous = item.sample.ids[positions]
        future = features[send(positions, features.device), features.shape[1] - future_channels :]
        by_anchor = item.anchors, item.remaining, previous, trained, top_ids, top_logits, future
        if item.context is not None:
            return cls(features[send(item.context, features.device)], item.context, *by_anchor)
        features = features[: item.context_length]
        return cls(features, torch.arange(len(features)), *by_anchor)

    @classmethod
    def stack(cls, rows: Sequence["Batch"], device: torch.device) -> "Batch":
        """A row for each, padded to the longest."""
        columns = []
        for index, column in enumerate(zip(*(row.tensors for row in rows), strict=True)):
            padding = -1 if cls._fields[index] == "positions" else 0
            columns.append(pad_sequence(list(column), batch_first=True, padding_value=padding))
        return cls.from_tensors([send(column, device) for column in columns])

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All fields but `packing`."""
        return self[:-1]

    @property
    def anchor_tokens(self) -> Tensor:
        return self.previous[..., 0]

    def split(self, anchors: int) -> Iterator["Batch"]:
        """Into parts with this many anchors each, and the same features."""
        features, positions, *by_anchor = self.tensors
        for start in range(0, self.anchors.shape[1], anchors):
            parts = (each[:, start : start + anchors] for each in by_anchor)
            yield Batch.from_tensors([features, positions, *parts])


def sample_context(anchors: np.ndarray, share: float, random: np.random.Generator) -> Tensor:
    """The positions just before each anchor, the first one, and this share of all.

    Projecting the whole context would be the largest part of a step, and a small draft reads little
    of it.
    """
    is_read = random.random(anchors[-1]) < share
    is_read[0] = True  # the attention sink
    for distance in range(1, NEAR_POSITIONS + 1):
        is_read[np.maximum(anchors - distance, 0)] = True
    return torch.from_numpy(np.flatnonzero(is_read))


def draw_step(
    data: Mixture, seed: int, step: int, sequences: int, anchors: int, context_share: float = 1.0
) -> list[Anchored]:
    """The global batch of a step. An anchor is any answer token that has a successor."""
    drawn = []
    for place in range(step * sequences, (step + 1) * sequences):
        sample = data.at(seed, place)
        usable = Anchored.everywhere(sample).anchors.numpy()
        random = np.random.default_rng([seed, place, 1])
        chosen = np.sort(random.permutation(usable)[:anchors])
        context = None
        if context_share < 1 and len(chosen):
            context = sample_context(chosen, context_share, random)
        drawn.append(Anchored(sample, torch.from_numpy(chosen), context))
    return drawn


def micro_batches(items: Sequence[Anchored], size: int) -> list[list[Anchored]]:
    """This rank's part of a global batch, in groups of like length, the longest first.

    Every rank gets the same number of groups, some perhaps empty, since each pass is collective.
    """
    waiting = sorted(items, key=lambda item: -len(item.sample.ids))
    groups = []
    while waiting:
        fitting = TOKENS_PER_PASS // len(waiting[0].sample.ids)
        count = ranks.count() * max(1, min(size, fitting))
        groups.append(list(ranks.share(waiting[:count])))
        del waiting[:count]
    return groups


def collate(
    items: Sequence[Anchored], features: Features, guesses: int, future_channels: int = 0
) -> Batch:
    """Fetch the target's features and logits for these samples, and pad them to one batch."""
    return Batch.stack(fetch(items, features, guesses, future_channels), features.target.device)


def fetched_items(items: Sequence[Anchored]) -> list[Anchored]:
    """A rank with nothing to do still makes the pass, on an anchor that trains nothing."""
    padding = Anchored(Sample(torch.tensor([0, 0]), 1), torch.tensor([1]))
    return [item for item in items if len(item.anchors)] or [padding]


def wanted_by(groups: Iterable[Sequence[Anchored]], guesses: int) -> Iterator[Wanted]:
    """What `fetch` will ask for, if it is given these in turn."""
    for group in groups:
        for item in fetched_items(group):
            positions, _ = item.logit_positions(guesses)
            yield item.sample, positions.unique()


def fetch(
    items: Sequence[Anchored], features: Features, guesses: int, future_channels: int = 0
) -> list[Batch]:
    """Each sample's tensors, to be stacked or packed."""
    items = fetched_items(items)
    wanted = []
    indices = []
    for item in items:
        positions, _ = item.logit_positions(guesses)
        unique, index = positions.unique(return_inverse=True)  # blocks overlap
        wanted.append((item.sample, unique))
        indices.append(send(index, features.target.device))
    with features.target.with_dummy_forwards():
        traces = features.get(wanted)

    parts = []
    for item, index, trace in zip(items, indices, traces, strict=True):
        by_guess = Trace(trace.features, trace.top_ids[index], trace.top_logits[index])
        parts.append(Batch.of(item, by_guess, future_channels))
    return parts
