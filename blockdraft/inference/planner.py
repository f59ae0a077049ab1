"""How much to speculate at each step, down to not at all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, zip_longest
from math import log
from typing import NamedTuple

from blockdraft.inference.copying import History
from blockdraft.inference.costs import Costs
from blockdraft.inference.lattice import Lattice
from blockdraft.inference.odds import WITH_DRAFT, WITHOUT_DRAFT, Odds
from blockdraft.inference.proposer import Shortlist
from blockdraft.inference.tree import Sources, Tree, grow

SMOOTHING = 0.05
PROBE_EVERY = 16  # steps, while the draft does not pay
WEIGH_EVERY = 4  # drafted steps


class Start(NamedTuple):
    """What a row's next tree grows from."""

    anchor: int  # its token
    room: int
    lattice: Lattice | None
    history: History | None
    may_branch: bool = True


class Plan(NamedTuple):
    trees: list[Tree]
    width: int


@dataclass
class Planner:
    """It learns as it goes, so one planner should serve many requests."""

    shortlist: Shortlist | None = None
    # A fixed budget, the anchor included. Nothing is then timed or learned, so every run repeats.
    nodes: int | None = None
    copying: bool = True
    costs: Costs | None = None
    with_draft: Odds = field(default_factory=lambda: Odds(list(WITH_DRAFT)))
    without_draft: Odds = field(default_factory=lambda: Odds(list(WITHOUT_DRAFT)))
    advantage: float = 0.05  # the log of the speed with the draft over that without, smoothed
    steps: int = 0

    @property
    def drafting(self) -> bool:
        """Whether the coming step should end with a draft pass."""
        return self.nodes is not None or self.advantage > 0 or self.steps % PROBE_EVERY == 0

    def plan(self, starts: Sequence[Start], draws_chain: bool) -> Plan:
        self.steps += 1
        if self.nodes is not None:
            trees = [self._grow(start, self.nodes, 0, draws_chain) for start in starts]
            return Plan(trees, max(self.nodes, *(len(tree.tokens) for tree in trees)))
        plan, speed = self._fastest(starts)
        is_due = self.advantage <= 0 or self.steps % WEIGH_EVERY == 0
        if is_due and all(start.lattice for start in starts):
            _, without = self._fastest([start._replace(lattice=None) for start in starts])
            self.advantage += WEIGH_EVERY * SMOOTHING * (log(speed / without) - self.advantage)
        return plan

    def _fastest(self, starts: Sequence[Start]) -> tuple[Plan, float]:
        """The width with the most expected tokens a second, and that speed."""
        assert self.costs is not None
        drafted, widths = any(start.lattice for start in starts), self.costs.widths
        seconds, least = price_list(self.costs, len(starts), drafted)
        trees = [self._grow(start, widths[-1], least, False) for start in starts]
        gains = list(accumulate(map(sum, zip_longest(*(t.chances for t in trees), fillvalue=0))))
        speeds = {width: gains[min(width, len(gains)) - 1] / seconds[width] for width in widths}
        width = max(speeds, key=speeds.__getitem__)
        return Plan([tree.cut(width) for tree in trees], width), speeds[width]

    def _grow(self, start: Start, width: int, least_chance: float, draws_chain: bool) -> Tree:
        tree = Tree([start.anchor])
        if draws_chain and start.lattice:
            tree = Tree.chain(start.anchor, start.lattice, is_drawn=True)
        odds = self.with_draft, self.without_draft
        sources = Sources(start.lattice, start.history, *odds, start.may_branch)
        return grow(tree, sources, width, start.room - 1, least_chance)


@lru_cache(maxsize=64)
def price_list(costs: Costs, rows: int, drafted: bool) -> tuple[dict[int, float], float]:
    """The seconds of a step by its width, and the chance under which a node can hardly pay."""
    seconds = {w: costs.step(rows * w) + drafted * costs.draft(rows) for w in costs.widths}
    return seconds, max(0.01, 0.5 * (seconds[16] / seconds[1] - 1) / 15)
