"""The device's side of decoding: verify trees, keep the accepted paths, and draft again.

A step ends with the next draft pass, so one read brings the host both the new tokens and what it
needs to plan the next trees. In between, no shape depends on data and nothing waits for the device.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockdraft.draft.network import Draft
from blockdraft.inference.graphs import Graphs
from blockdraft.inference.lattice import Lattice
from blockdraft.inference.proposer import Proposer, Shortlist
from blockdraft.inference.rules import Coupled, Nodes
from blockdraft.inference.sampling import gumbel, noise_keys, penalized
from blockdraft.inference.tree import Tree, as_arrays
from blockdraft.target.adapter import Target
from blockdraft.target.cache import KVCache, Span
from blockdraft.target.trace import Trace

GRAPHED_ROWS = 16  # a larger batch hides the launches, and meets too many shapes
GRAPHED_LENGTH = 256  # a graph attends to a multiple of this


class Row(NamedTuple):
    anchor: int  # the position of the last token, which the target has not yet run on
    seed: int
    room: int  # tokens that the answer may still take


class Outcome(NamedTuple):
    tokens: list[int]
    lattice: Lattice | None
    trace: Trace | None


def can_graph(target: Target, rows: int, record: tuple[int, ...]) -> bool:
    return target.device.type == "cuda" and target.is_fused and rows <= GRAPHED_ROWS and not record


class Stepper:
    """Holds the caches of a batch. `record` names the taps to trace, with no draft."""

    def __init__(
        self,
        target: Target,
        rule: Coupled,
        size: tuple[int, int],
        draft: Draft | None = None,
        shortlist: Shortlist | None = None,
        record: tuple[int, ...] = (),
    ) -> None:
        self.target, self.rule, self.record, self.device = target, rule, record, target.device
        self.cache = target.new_cache(*size)
        self.proposer = draft and Proposer(draft, target, KVCache(*size), shortlist)
        self.taps = draft.config.target_layer_ids if draft else record
        has_penalty = rule.sampling.repetition_penalty != 1
        vocabulary = target.shape.vocab_size if has_penalty else 0
        self.seen = torch.zeros(size[0], vocabulary, dtype=torch.bool, device=self.device)
        self.graphs = Graphs(self.device) if can_graph(target, size[0], record) else None
        self.lazy = self.device.type == "cpu"  # there, a look at a result is free
        self.shapes: list[torch.Size] = []  # of a row's lattice
        self.traced: Trace | None = None

    def running(self) -> AbstractContextManager[Any]:
        # FSDP keeps tensors between passes, which inference mode would spoil for later ones.
        return torch.no_grad() if self.target.sharded else torch.inference_mode()

    def prefill(
        self, prompts: Sequence[list[int]], index: int, rows: Sequence[Row], drafting: bool
    ) -> list[Outcome]:
        """Prompts of one length, in consecutive rows from `index` on."""
        with self.running():
            ids, recorded = torch.tensor(prompts, device=self.device), []
            for span, hidden, features in self.target.prefill(ids, index, self.cache, self.taps):
                last = hidden[:, -1:]
                if self.proposer:
                    self.proposer.observe(features, span)
                recorded += [features.bfloat16()] if self.record else []
            span = Span.at(index, [row.anchor for row in rows], 1, self.device)
            if self.seen.numel():
                self.seen[span.rows].zero_().scatter_(1, ids, True)
            trees = [Tree(prompt[-1:]) for prompt in prompts]
            stacked, *fields = (x.to(self.device) for x in inputs_for(trees, rows, 1))
            logits = self.target.logits(last)
            if recorded:
                self.traced = Trace.of(torch.cat(recorded, dim=1), logits)
            tokens, _, counts = self._choose(logits, Nodes(*fields), stacked, span)
            return self._read(self._result(tokens, counts, stacked, span, drafting), 1)

    def step(
        self, trees: Sequence[Tree], rows: Sequence[Row], width: int, drafting: bool
    ) -> list[Outcome]:
        inputs, end = inputs_for(trees, rows, width), max(row.anchor for row in rows) + width
        with self.running():
            if self.graphs is None:
                branches = any(t.parents[1:] != list(range(len(t.parents) - 1)) for t in trees)
                result = self._step(end, branches, drafting, *(x.to(self.device) for x in inputs))
            else:
                end = min(end + -end % GRAPHED_LENGTH, self.cache.capacity)
                step = partial(self._step, end, width > 2, drafting)
                result = self.graphs.run((end, drafting), step, inputs)
            return self._read(result, width)

    def move(self, source: int, destination: int, length: int) -> None:
        with self.running():
            self.seen[destination] = self.seen[source]
            for cache in (self.cache, self.proposer.cache) if self.proposer else (self.cache,):
                cache.move(source, destination, length)

    def _step(
        self, end: int, branches: bool, drafting: bool, rows: Tensor, *fields: Tensor
    ) -> Tensor:
        nodes, anchors = Nodes(*fields), rows[:, :1]
        slots = anchors + torch.arange(nodes.tokens.shape[1], device=self.device)
        span = chain = Span(slice(0, len(rows)), slots, slots, end)
        if branches:
            positions = anchors + nodes.ancestors.sum(dim=-1) - 1
            span = Span(chain.rows, slots, positions, end, nodes.ancestors)
        hidden, features = self.target(nodes.tokens.clamp(min=0), span, self.cache, self.taps)
        logits = self.target.logits(hidden)
        if self.record:
            self.traced = Trace.of(features, logits)
        tokens, order, counts = self._choose(logits, nodes, rows, span)
        self.cache.keep(span, counts if slots.shape[1] > 1 else None)
        if branches:
            kept = order[:, : int(counts.max())] if self.lazy else order
            self.cache.reorder(span, kept)
            features = features.take_along_dim(order[..., None], dim=1)
        if self.proposer:
            self.proposer.observe(features, chain)
        return self._result(tokens, counts, rows, chain, drafting)

    def _choose(
        self, logits: Tensor, nodes: Nodes, rows: Tensor, span: Span
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens to emit and their nodes, each [batch, width], and how many of them count."""
        sampling, keys = self.rule.sampling, span.positions
        if self.seen.numel():
            own = nodes.tokens[:, None]
            along = torch.where(nodes.ancestors & (own >= 0), own, own[..., :1])
            seen = self.seen[span.rows, None].expand_as(logits).scatter(-1, along, True)
            logits = penalized(logits, seen, sampling.repetition_penalty)
        if sampling.temperature:
            keys = noise_keys(rows[:, 1], span.positions + 1)
        chosen = self.rule.verify(logits, nodes, keys, self.lazy)
        order, counts = nodes.path(chosen)
        if self.seen.numel():
            last = order.gather(1, counts[:, None] - 1)
            self.seen[span.rows] = seen.take_along_dim(last[..., None], dim=1)[:, 0]
        return chosen.gather(1, order), order, counts

    def _result(
        self, tokens: Tensor, counts: Tensor, rows: Tensor, span: Span, drafting: bool
    ) -> Tensor:
        """All that the host needs, in one tensor. fp64 holds token ids exactly."""
        parts = [counts[:, None], tokens]
        if self.proposer and drafting:
            anchors, last = rows[:, 0] + counts, tokens.gather(1, counts[:, None] - 1)[:, 0]
            # As in the reference loop, a block does not reach past the end of its answer.
            proposal = self.proposer.propose(last, anchors, span, rows[:, 2] - counts + 1)
            noise = torch.zeros_like(proposal.candidates)
            if self.rule.sampling.temperature:
                ahead = anchors[:, None] + 1 + torch.arange(noise.shape[1], device=self.device)
                keys = noise_keys(rows[:, 1], ahead)
                noise = gumbel(self.rule.draft_noise(keys, anchors, proposal.candidates))
            parts += [*proposal, noise]
            self.shapes = [part.shape[1:] for part in parts[2:]]
        return torch.cat([part.flatten(1).double() for part in parts], dim=1)

    def _read(self, result: Tensor, width: int) -> list[Outcome]:
        outcomes, ends = [], np.cumsum([prod(shape) for shape in self.shapes[:-1]])
        for index, values in enumerate(result.cpu().numpy()):
            lattice, tokens = None, values[1 : 1 + int(values[0])].astype(np.int64).tolist()
            if len(values) > 1 + width:
                parts = zip(np.split(values[1 + width :], ends), self.shapes, strict=True)
                candidates, scores, others, noise = (part.reshape(shape) for part, shape in parts)
                lattice = Lattice(candidates, scores, others, noise, self.rule.drafting)
            trace = self.traced and Trace(*(part[index] for part in self.traced))
            outcomes.append(Outcome(tokens, lattice, trace))
        return outcomes


def inputs_for(trees: Sequence[Tree], rows: Sequence[Row], width: int) -> list[Tensor]:
    return [torch.tensor(rows), *map(torch.from_numpy, as_arrays(trees, width))]
