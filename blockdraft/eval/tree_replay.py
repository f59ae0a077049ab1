"""Greedy decoding with trees, replayed on the host over answers that already exist.

The draft runs once for each anchor that a replay reaches, on the target's stored features, so any
number of planners can be compared on an answer without running the target.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.inference.lookup import NgramLookup
from blockdraft.inference.planner import Planner
from blockdraft.inference.proposer import Lattice, Proposer
from blockdraft.inference.sequence import GREEDY, Request, Sequence
from blockdraft.inference.tree import Tree
from blockdraft.target.cache import KVCache, Span

Lattices = Callable[[int], Lattice]  # by the anchor's position


def context_of(sample: Sample, features: Features) -> Tensor:
    """The features of all tokens but the last. [1, length, taps * hidden]"""
    (trace,) = features.get([(sample, torch.tensor([len(sample.ids) - 2]))])
    return trace.features[None].to(features.target.dtype)


@torch.no_grad()
def lattices_along(proposer: Proposer, sample: Sample, context: Tensor) -> Lattices:
    device = context.device
    last = len(sample.ids) - 1
    kv_cache = KVCache(1, len(sample.ids) + proposer.guesses)
    proposer.observe(context, Span.at(0, [0], last, device), kv_cache)

    def row(value: int) -> Tensor:
        return torch.tensor([value], device=device)

    @cache
    @torch.no_grad()
    def lattice_at(anchor: int) -> Lattice:
        span = Span.at(0, [anchor - 1], 1, device)
        token = int(sample.ids[anchor])
        proposal = proposer.propose(row(token), row(anchor), row(last - anchor), span, kv_cache)
        candidates, scores, others = (part[0].cpu().numpy() for part in proposal)
        return Lattice(candidates, scores, others, np.zeros(candidates.shape), GREEDY)

    return lattice_at


def replay_trees(planner: Planner, sample: Sample, lattices: Lattices | None) -> list[int]:
    """The tokens that each pass produces."""
    answer = sample.answer
    sequence = Sequence(Request(sample.prompt, len(answer)), len(answer))
    if planner.uses_lookup:
        sequence.lookup = NgramLookup(sample.prompt)
    sequence.extend(answer[:1], stop_ids=frozenset())
    while not sequence.finished:
        if lattices is not None:
            sequence.lattice = lattices(sequence.anchor_position)
        (tree,), _ = planner.plan([sequence], may_branch=True)
        emitted = verified(tree, answer[len(sequence.tokens) :])
        sequence.produced.append(sequence.extend(emitted, stop_ids=frozenset()))
        planner.learn(tree, emitted)
    return sequence.produced


def verified(tree: Tree, rest: list[int]) -> list[int]:
    """The start of the answer's rest that the tree holds, and the target's own token after it."""
    children = tree.children()
    node = 0
    for accepted, token in enumerate(rest):
        if (node, token) not in children:
            return rest[: accepted + 1]
        node = children[node, token]
    return rest
