"""Guesses as a tree, and the likeliest tree of a given size (DDTree, arXiv 2604.12989)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
import torch

from blockdraft.inference.acceptance_model import (
    ANY_OTHER,
    AcceptanceModel,
    Evidence,
    gather_evidence,
    gather_evidence_with_corpus,
)
from blockdraft.inference.corpus import EMPTY, Corpus
from blockdraft.inference.lookup import Matches, NgramLookup
from blockdraft.inference.prediction import Alignment, Prediction
from blockdraft.inference.proposer import Lattice
from blockdraft.inference.verification import PADDING, Nodes

MAX_WIDTH = 64  # nodes


class Draw(NamedTuple):
    """What a chain was drawn from, which rejection sampling needs to know. [guesses, k] each"""

    candidates: list[list[int]]
    probabilities: np.ndarray


class NodeEstimate(NamedTuple):
    """What is known of one node of a grown tree."""

    probability: float  # that it is accepted
    depth: int
    candidate_index: int
    matches: Matches  # in the sequence
    ngram: int  # its longest match in the corpus
    # About the token after it:
    model: AcceptanceModel
    evidence: Evidence
    next_probabilities: dict[int, float]
    alignment: Alignment | None  # with the prediction


@dataclass
class Tree:
    """Node 0 is the anchor, and a parent comes before its children."""

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [0])
    draw: Draw | None = None  # if the first nodes are a drawn chain
    estimates: list[NodeEstimate] = field(default_factory=list)  # of each node, if it was grown

    @classmethod
    def chain(cls, anchor_token: int, lattice: Lattice, is_drawn: bool) -> "Tree":
        indices = lattice.chain()
        guesses = [lattice.candidates[guess][index] for guess, index in enumerate(indices)]
        draw = Draw(lattice.candidates, lattice.probabilities(indices)) if is_drawn else None
        return cls([anchor_token, *guesses], [0, *range(len(guesses))], draw)

    @property
    def is_chain(self) -> bool:
        return self.parents[1:] == list(range(len(self.parents) - 1))

    def children(self) -> dict[tuple[int, int], int]:
        """Each node but the anchor, by its parent and its token."""
        return {(self.parents[n], self.tokens[n]): n for n in range(1, len(self.tokens))}

    def along(self, emitted: list[int]) -> Iterator[tuple[NodeEstimate, int]]:
        """Each node of the accepted path, with the token that the target chose after it."""
        children = self.children()
        node = 0
        for token in emitted:
            yield self.estimates[node], token
            node = children.get((node, token), 0)

    def truncate(self, width: int) -> None:
        del self.tokens[width:]
        del self.parents[width:]
        del self.estimates[width:]


class Growth:
    """A tree that grows best first, so that its first nodes are the best tree of that width."""

    def __init__(
        self,
        tree: Tree,
        estimate: Callable[[Tree, int], NodeEstimate],
        max_depth: int,
        min_probability: float,
        may_branch: bool,
    ) -> None:
        self.tree = tree
        self.estimate = estimate
        self.max_depth = max_depth
        self.min_probability = min_probability
        self.may_branch = may_branch
        self.given = tree.children()
        self.frontier: list[tuple[float, int, int]] = []  # a heap of (-probability, parent, token)
        self.expected_tokens = 0.0  # from verifying the tree as it stands
        for node in range(len(tree.tokens)):
            self._expand(node)

    @property
    def next_probability(self) -> float:
        """Of the node that would come next. No later one is likelier."""
        return -self.frontier[0][0] if self.frontier else 0.0

    def widen(self, width: int) -> None:
        tree = self.tree
        while self.frontier and len(tree.tokens) < width:
            _, parent, token = heappop(self.frontier)
            tree.tokens.append(token)
            tree.parents.append(parent)
            self._expand(len(tree.tokens) - 1)

    def _expand(self, node: int) -> None:
        estimate = self.estimate(self.tree, node)
        self.tree.estimates.append(estimate)
        self.expected_tokens += estimate.probability
        if not self.may_branch:
            self.frontier.clear()
        if estimate.depth >= self.max_depth:
            return
        for token, share in estimate.next_probabilities.items():
            probability = estimate.probability * share
            if probability < self.min_probability:
                continue
            if token != ANY_OTHER and (node, token) not in self.given:
                heappush(self.frontier, (-probability, node, token))


class TreeBuilder:
    """Grows trees from the draft's candidates, the lookup's, a corpus's and a prediction's."""

    def __init__(self, corpus: Corpus | None = None) -> None:
        self.corpus = corpus
        # The model without a draft also serves past the end of the block.
        if corpus is None:
            self.with_draft = AcceptanceModel.with_draft()
            self.without_draft = AcceptanceModel.without_draft()
        else:
            self.with_draft = AcceptanceModel.with_draft_and_corpus()
            self.without_draft = AcceptanceModel.with_corpus_alone()

    def start(
        self,
        tree: Tree,
        lattice: Lattice | None,
        lookup: NgramLookup | None,
        *,
        max_depth: int,
        min_probability: float = 0.0,
        may_branch: bool = True,
        prediction: Prediction | None = None,
    ) -> Growth:
        """From an anchor or a chain."""
        estimate = partial(self._estimate, lattice, lookup, prediction)
        return Growth(tree, estimate, max_depth, min_probability, may_branch)

    def grow(
        self,
        tree: Tree,
        lattice: Lattice | None,
        lookup: NgramLookup | None,
        *,
        width: int,
        max_depth: int,
        may_branch: bool = True,
        prediction: Prediction | None = None,
    ) -> Tree:
        """Add the likeliest nodes to an anchor or a chain, until it has `width` of them."""
        growth = self.start(
            tree, lattice, lookup, max_depth=max_depth, may_branch=may_branch, prediction=prediction
        )
        growth.widen(width)
        return tree

    def learn(self, tree: Tree, emitted: list[int]) -> None:
        """Tell the acceptance models what the target chose along the accepted path."""
        for estimate, token in tree.along(emitted):
            estimate.model.learn(estimate.evidence, token)

    def _estimate(
        self,
        lattice: Lattice | None,
        lookup: NgramLookup | None,
        prediction: Prediction | None,
        tree: Tree,
        node: int,
    ) -> NodeEstimate:
        corpus = self.corpus
        if node == 0:
            probability = 1.0
            depth = 0
            index = 0
            matches = lookup.matches if lookup else {}
            ngram = corpus.ending(lookup.tokens) if corpus and lookup else EMPTY
            alignment = prediction.alignment if prediction else None
        else:
            parent = tree.estimates[tree.parents[node]]
            token = tree.tokens[node]
            probability = parent.probability * parent.next_probabilities.get(token, 0)
            depth = parent.depth + 1
            index = lattice.index(parent.depth, token) if lattice else 0
            matches = lookup.after(parent.matches, token) if lookup else {}
            ngram = corpus.after(parent.ngram, token) if corpus else EMPTY
            alignment = None
            if prediction and parent.alignment:
                alignment = prediction.after(parent.alignment, token)

        drafted = None
        if lattice is not None and depth < lattice.guesses:
            drafted = lattice.likely_tokens(depth, index)
        looked_up = lookup.continuations(matches) if lookup else {}
        is_root = node == 0
        if corpus is None:
            evidence = gather_evidence(drafted, looked_up, is_root)
        else:
            successors = corpus.successors(ngram)
            seen = lookup.positions if lookup else {}
            evidence = gather_evidence_with_corpus(drafted, looked_up, successors, seen, is_root)
        model = self.without_draft if drafted is None else self.with_draft
        shares = model.probabilities(evidence)
        if prediction and alignment:
            shares = prediction.blended(alignment, shares)
        return NodeEstimate(
            probability, depth, index, matches, ngram, model, evidence, shares, alignment
        )


def as_nodes(trees: list[Tree], width: int) -> Nodes:
    """A batch of trees as tensors on the CPU, each padded to `width` nodes."""
    tokens = np.array([tree.tokens + [PADDING] * (width - len(tree.tokens)) for tree in trees])
    parents = np.array([tree.parents + [0] * (width - len(tree.tokens)) for tree in trees])
    rows = np.arange(len(trees))
    ancestors = np.tile(np.eye(width, dtype=bool), (len(trees), 1, 1))
    for node in range(1, width):
        ancestors[:, node] |= ancestors[rows, parents[:, node]]

    draws = {row: tree.draw for row, tree in enumerate(trees) if tree.draw}
    shape = next((draw.probabilities.shape for draw in draws.values()), (0, 1))
    candidates = np.zeros((len(trees), *shape), dtype=np.int64)
    probabilities = np.zeros((len(trees), *shape))
    for row, draw in draws.items():
        candidates[row] = draw.candidates
        probabilities[row] = draw.probabilities
    return Nodes(*map(torch.from_numpy, (tokens, parents, ancestors, candidates, probabilities)))
