"""Planners decide what a step verifies: a chain, a tree of fixed size, or the fastest tree."""

from collections.abc import Callable
from math import log
from typing import Protocol

from blockdraft.config import Sampling
from blockdraft.inference.corpus import Corpus
from blockdraft.inference.costs import CostTable
from blockdraft.inference.sequence import Sequence
from blockdraft.inference.tree import MAX_WIDTH, Growth, Tree, TreeBuilder

MIN_NODE_PROBABILITY = 0.01
SMOOTHING = 0.2  # for each comparison
PROBE_EVERY = 16  # steps between tries of a draft that does not pay
COMPARE_EVERY = 8  # steps between comparisons of the speed with the draft and without


class Planner(Protocol):
    uses_lookup: bool
    max_width: int  # the widest tree that it plans, or 0 if it keeps to the draft's block

    @property
    def wants_proposals(self) -> bool:
        """Whether the coming pass of the target should be followed by one of the draft."""

    def plan(self, sequences: list[Sequence], may_branch: bool) -> tuple[list[Tree], int]:
        """A tree for each sequence, and the width to pad them to."""

    def learn(self, tree: Tree, emitted: list[int]) -> None:
        """Hear what the target made of a planned tree."""


def chain_of(sequence: Sequence) -> Tree:
    """The draft's best path, or without a draft the anchor alone."""
    if sequence.lattice is None:
        return Tree(sequence.tokens[-1:])
    return Tree.chain(sequence.tokens[-1], sequence.lattice, sequence.rule.draws_chain)


def widest(trees: list[Tree]) -> int:
    return max(len(tree.tokens) for tree in trees)


class ChainPlanner:
    """What serving engines do."""

    uses_lookup = False
    max_width = 0
    wants_proposals = True

    def plan(self, sequences: list[Sequence], may_branch: bool) -> tuple[list[Tree], int]:
        trees = [chain_of(sequence) for sequence in sequences]
        return trees, widest(trees)

    def learn(self, tree: Tree, emitted: list[int]) -> None:
        pass


class FixedTreePlanner:
    """Trees of `nodes` tokens, the anchor included. Nothing is timed or learned, so runs repeat."""

    max_width = MAX_WIDTH
    wants_proposals = True

    def __init__(self, nodes: int, uses_lookup: bool = True, corpus: Corpus | None = None) -> None:
        self.nodes = nodes
        self.uses_lookup = uses_lookup
        self.builder = TreeBuilder(corpus)

    def plan(self, sequences: list[Sequence], may_branch: bool) -> tuple[list[Tree], int]:
        trees = []
        for sequence in sequences:
            start = chain_of(sequence) if sequence.rule.draws_chain else Tree(sequence.tokens[-1:])
            tree = self.builder.grow(
                start,
                sequence.lattice,
                sequence.lookup,
                width=self.nodes,
                max_depth=sequence.remaining_tokens - 1,
                may_branch=may_branch,
                prediction=sequence.prediction,
            )
            trees.append(tree)
        return trees, max(self.nodes, widest(trees))

    def learn(self, tree: Tree, emitted: list[int]) -> None:
        pass


class AdaptivePlanner:
    """At each step, the width with the most expected tokens a second, down to plain decoding.

    It also switches off a draft that does not pay. It learns as it goes, so one planner should
    serve many requests.
    """

    max_width = MAX_WIDTH

    def __init__(
        self,
        measure_costs: Callable[[Sampling], CostTable],
        uses_lookup: bool = True,
        corpus: Corpus | None = None,
    ) -> None:
        self.measure_costs = measure_costs
        self.uses_lookup = uses_lookup
        self.builder = TreeBuilder(corpus)
        self.cost_tables: dict[tuple[bool, ...], CostTable] = {}
        self.draft_gain = 0.05  # the log of the speed with the draft over that without, smoothed
        self.steps = 0

    @property
    def wants_proposals(self) -> bool:
        return self.draft_gain > 0 or self.steps % PROBE_EVERY == 0

    def plan(self, sequences: list[Sequence], may_branch: bool) -> tuple[list[Tree], int]:
        self.steps += 1
        # Under rejection sampling the tokens depend on the tree, which must then not depend on the
        # clock or on other requests. Such a sequence gets the draft's chain. With no draft nothing
        # is drawn, so every token is the target's own choice, whatever the tree.
        drawn = [each for each in sequences if each.rule.draws_chain and each.lattice]
        trees = {each: chain_of(each) for each in drawn}
        width = 1
        if free := [each for each in sequences if each not in trees]:
            grown, width, speed = self._fastest(free, may_branch, use_draft=True)
            trees.update(zip(free, grown, strict=True))
            self._weigh_draft(free, may_branch, speed)
        ordered = [trees[each] for each in sequences]
        return ordered, max(width, widest(ordered))

    def learn(self, tree: Tree, emitted: list[int]) -> None:
        if tree.estimates:
            self.builder.learn(tree, emitted)

    def _weigh_draft(self, sequences: list[Sequence], may_branch: bool, speed: float) -> None:
        is_due = self.draft_gain <= 0 or self.steps % COMPARE_EVERY == 0
        if is_due and all(each.lattice for each in sequences):
            _, _, speed_without = self._fastest(sequences, may_branch, use_draft=False)
            gain = log(speed / speed_without)
            self.draft_gain += SMOOTHING * (gain - self.draft_gain)

    def _fastest(
        self, sequences: list[Sequence], may_branch: bool, use_draft: bool
    ) -> tuple[list[Tree], int, float]:
        """The trees and the width with the most expected tokens a second, and that speed."""
        use_draft = use_draft and any(each.lattice for each in sequences)
        context_tokens = sum(each.anchor_position for each in sequences)
        seconds = self._costs(sequences).by_width(len(sequences), use_draft, context_tokens)
        growths = [
            self.builder.start(
                Tree(sequence.tokens[-1:]),
                sequence.lattice if use_draft else None,
                sequence.lookup,
                max_depth=sequence.remaining_tokens - 1,
                min_probability=MIN_NODE_PROBABILITY,
                may_branch=may_branch,
                prediction=sequence.prediction,
            )
            for sequence in sequences
        ]
        width, speed = fastest_width(growths, seconds)
        trees = [growth.tree for growth in growths]
        for tree in trees:
            tree.truncate(width)
        return trees, width, speed

    def _costs(self, sequences: list[Sequence]) -> CostTable:
        """For the costliest sampling in the batch. Each kind is measured when it first comes."""
        sampling = max((each.request.sampling for each in sequences), key=sampling_work)
        work = sampling_work(sampling)
        if work not in self.cost_tables:
            self.cost_tables[work] = self.measure_costs(sampling)
        return self.cost_tables[work]


def fastest_width(growths: list[Growth], seconds: dict[int, float]) -> tuple[int, float]:
    """The width with the most expected tokens a second, and that speed.

    The trees grow through the rising widths of `seconds`, until no wider one can be faster.
    """
    best_width = 1
    best_speed = 0.0
    for width in seconds:
        for growth in growths:
            growth.widen(width)
        tokens = sum(growth.expected_tokens for growth in growths)
        if tokens / seconds[width] > best_speed:
            best_width = width
            best_speed = tokens / seconds[width]

        most_per_node = sum(growth.next_probability for growth in growths)
        can_be_faster = any(
            tokens + most_per_node * (wider - width) > best_speed * seconds[wider]
            for wider in seconds
            if wider > width
        )
        if not can_be_faster:
            break
    return best_width, best_speed


def sampling_work(sampling: Sampling) -> tuple[bool, ...]:
    """The parts of sampling that take time."""
    return sampling.temperature > 0, sampling.top_p < 1, sampling.repetition_penalty != 1
