"""Guesses as a tree, and the likeliest tree under a budget of nodes (DDTree, arXiv 2604.12989)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from blockdraft.inference.copying import History, Matches
from blockdraft.inference.lattice import Lattice
from blockdraft.inference.odds import Odds, Options, options_from
from blockdraft.inference.rules import OPEN


@dataclass
class Tree:
    """Node 0 is the anchor. Every prefix of the lists is a tree too."""

    tokens: list[int]
    parents: list[int] = field(default_factory=lambda: [0])
    drawn: tuple[list[list[int]], np.ndarray] | None = None  # see `Nodes`
    # Only in a grown tree: each node's chance to be accepted, and what was known of its successor.
    chances: list[float] = field(default_factory=list)
    judged: list[tuple[Odds, Options]] = field(default_factory=list)

    @classmethod
    def chain(cls, anchor: int, lattice: Lattice, is_drawn: bool) -> "Tree":
        places = lattice.chain()
        guesses = [found[place] for found, place in zip(lattice.candidates, places, strict=True)]
        drawn = (lattice.candidates, lattice.chances(places)) if is_drawn else None
        return cls([anchor, *guesses], [0, *range(len(guesses))], drawn)

    def cut(self, width: int) -> "Tree":
        del self.tokens[width:], self.parents[width:]
        return self

    def learn(self, emitted: Sequence[int]) -> None:
        """Tell the odds what the target took along the accepted path."""
        edges = zip(self.parents[1:], self.tokens[1:], strict=True)
        children, node = {edge: child for child, edge in enumerate(edges, 1)}, 0
        for token in emitted:
            odds, options = self.judged[node]
            odds.learn(options, token)
            node = children.get((node, token), 0)


class Sources(NamedTuple):
    lattice: Lattice | None
    history: History | None
    with_draft: Odds
    without_draft: Odds
    may_branch: bool = True


def grow(tree: Tree, sources: Sources, width: int, most_depth: int, least_chance: float) -> Tree:
    """Add the likeliest nodes to an anchor or a chain, one at a time."""
    lattice, history = sources.lattice, sources.history
    states: list[tuple[int, int, Matches]] = []  # depth, place among the candidates, matches
    onward: list[dict[int, float]] = []
    waiting: list[tuple[float, int, int]] = []
    given = set(zip(tree.parents[1:], tree.tokens[1:], strict=True))

    def expand(node: int) -> None:
        parent, token = tree.parents[node], tree.tokens[node]
        depth, place, chance, matches = 0, 0, 1.0, history.matches if history else {}
        if node:
            depth = states[parent][0] + 1
            chance = tree.chances[parent] * onward[parent].get(token, 0)
            place = lattice.place(depth - 1, token) if lattice else 0
            matches = history.after(states[parent][2], token) if history else {}
        drafted = lattice.options(depth, place) if lattice and depth < lattice.slots else None
        options = options_from(drafted, history.continuations(matches) if history else {}, not node)
        odds = sources.without_draft if drafted is None else sources.with_draft
        states.append((depth, place, matches))
        onward.append(odds.chances(options))
        tree.chances.append(chance)
        tree.judged.append((odds, options))
        if not sources.may_branch:
            waiting.clear()
        for child, share in onward[-1].items() if depth < most_depth else ():
            if child != OPEN and chance * share >= least_chance and (node, child) not in given:
                heappush(waiting, (-chance * share, node, child))

    for node in range(len(tree.tokens)):
        expand(node)
    while waiting and len(tree.tokens) < width:
        _, parent, token = heappop(waiting)
        tree.tokens.append(token)
        tree.parents.append(parent)
        expand(len(tree.tokens) - 1)
    return tree


def as_arrays(trees: Sequence[Tree], width: int) -> list[np.ndarray]:
    """The fields of `Nodes`."""
    tokens = np.array([tree.tokens + [OPEN] * (width - len(tree.tokens)) for tree in trees])
    parents = np.array([tree.parents + [0] * (width - len(tree.tokens)) for tree in trees])
    ancestors, rows = np.tile(np.eye(width, dtype=bool), (len(trees), 1, 1)), np.arange(len(trees))
    for node in range(1, width):
        ancestors[:, node] |= ancestors[rows, parents[:, node]]
    drawn = [np.array(each) for each in zip(*(t.drawn for t in trees if t.drawn), strict=True)]
    nothing = np.zeros((len(trees), 0, 1))
    return [tokens, parents, ancestors, *(drawn or [nothing.astype(np.int64), nothing])]
