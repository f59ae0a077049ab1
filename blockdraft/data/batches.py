"""Anchor batches. What a step trains on follows from the seed and the step, never the rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blockdraft import ranks
from blockdraft.data.features import Features
from blockdraft.data.mixture import Mixture
from blockdraft.data.shards import Sample

TOKENS_PER_PASS = 16_384  # with padding; a longer sequence goes alone


@dataclass(frozen=True)
class Anchored:
    """A sample with the anchors drawn for it. Slot k of a block predicts token anchor + k."""

    sample: Sample
    anchors: Tensor  # [anchors], sorted

    def slots(self, block_size: int) -> tuple[Tensor, Tensor]:
        """Each guess's teacher row, and whether it lies in the answer. [anchors, block - 1]"""
        rows = self.anchors[:, None] + torch.arange(block_size - 1)
        last = len(self.sample.ids) - 2
        return rows.clamp(max=last), rows <= last


class Batch(NamedTuple):
    features: Tensor  # [batch, length, taps * hidden]
    anchors: Tensor  # [batch, anchors]
    previous: Tensor  # [batch, anchors, slots]: the token before each slot, the anchor's first
    trained: Tensor  # [batch, anchors, slots]: false for padding and past the answer's end
    top_ids: Tensor  # [batch, anchors, slots, top]
    top_logits: Tensor  # [batch, anchors, slots, top]


def draw_step(data: Mixture, seed: int, step: int, sequences: int, anchors: int) -> list[Anchored]:
    """The global batch of a step. An anchor is any answer token that has a successor."""
    drawn = []
    for place in range(step * sequences, (step + 1) * sequences):
        sample = data.at(seed, place)
        usable = np.arange(sample.start, len(sample.ids) - 1)
        chosen = np.random.default_rng([seed, place, 1]).permutation(usable)[:anchors]
        drawn.append(Anchored(sample, torch.from_numpy(np.sort(chosen))))
    return drawn


def micro_batches(items: Sequence[Anchored], size: int) -> list[list[Anchored]]:
    """This rank's part of a global batch, in groups of like length, the longest first.

    Every rank gets the same number of groups, some perhaps empty, since each pass is collective.
    """
    waiting, groups = sorted(items, key=lambda item: -len(item.sample.ids)), []
    while waiting:
        count = ranks.count() * max(1, min(size, TOKENS_PER_PASS // len(waiting[0].sample.ids)))
        groups.append(list(ranks.share(waiting[:count])))
        del waiting[:count]
    return groups


def collate(items: Sequence[Anchored], features: Features, block_size: int) -> Batch:
    # In place of nothing, an anchor that trains nothing keeps the shapes whole.
    idle = Anchored(Sample(torch.tensor([0, 0]), 1), torch.tensor([1]))
    items = [item if len(item.anchors) else idle for item in items] or [idle]
    slots = [item.slots(block_size) for item in items]
    uniques = [rows.unique(return_inverse=True) for rows, _ in slots]
    with features.target.in_step():
        traces = features.get([(i.sample, u[0]) for i, u in zip(items, uniques, strict=True)])
    parts = []
    for item, (rows, trained), (_, index), trace in zip(items, slots, uniques, traces, strict=True):
        context = trace.features[: item.anchors[-1]]
        tops = trace.top_ids[index], trace.top_logits[index]
        parts.append((context, item.anchors, item.sample.ids[rows], trained, *tops))
    columns = (pad_sequence(list(column), batch_first=True) for column in zip(*parts, strict=True))
    return Batch(*(column.to(features.target.device) for column in columns))
