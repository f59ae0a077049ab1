"""Greedy decoding with trees, replayed on the host over answers that already exist.

The draft runs on the target's stored features, so any number of planners can be compared on an
answer without running the target.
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
from blockdraft.inference.proposer import DraftProposer, Lattice, Proposal
from blockdraft.inference.sequence import GREEDY, Request, Sequence
from blockdraft.inference.tree import Tree
from blockdraft.yielding import yield_point

Lattices = Callable[[int], Lattice]  # by the anchor's position

ANCHORS_AT_ONCE = 32  # each has logits for all its guesses


def context_of(sample: Sample, features: Features) -> Tensor:
    """The features of all tokens but the last. [1, length, taps * hidden]"""
    (trace,) = features.get([(sample, torch.tensor([len(sample.ids) - 2]))])
    return trace.features[None].to(features.target.dtype)


@torch.no_grad()
def lattices_along(proposer: DraftProposer, sample: Sample, context: Tensor) -> Lattices:
    """The draft runs for a stretch of anchors at once, when the first of them is asked for."""
    draft = proposer.draft
    ids = sample.ids.to(context.device)
    last = len(ids) - 1
    read = draft.context(context)

    @cache
    @torch.no_grad()
    def stretch(first: int) -> Proposal:
        anchors = torch.arange(first, min(first + ANCHORS_AT_ONCE, last), device=ids.device)
        tokens = ids[anchors]
        (states,) = draft(proposer.target.embedding, tokens[None], anchors[None], read)
        return proposer.score(tokens, states).on_host()

    @cache
    def lattice_at(anchor: int) -> Lattice:
        row = (anchor - sample.start) % ANCHORS_AT_ONCE
        proposal = stretch(anchor - row)
        return proposal.lattice(row, np.zeros(proposal.candidates.shape[1:]), GREEDY)

    return lattice_at


def replay_trees(
    planner: Planner, sample: Sample, lattices: Lattices | None, may_branch: bool = True
) -> list[int]:
    """The tokens that each pass produces."""
    answer = sample.answer
    sequence = Sequence(Request(sample.prompt, len(answer)), len(answer))
    if planner.uses_lookup:
        sequence.lookup = NgramLookup(sample.prompt)
    sequence.extend(answer[:1], stop_ids=frozenset())
    while not sequence.finished:
        yield_point()
        if lattices is not None:
            sequence.lattice = lattices(sequence.anchor_position)
        (tree,), _ = planner.plan([sequence], may_branch)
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
