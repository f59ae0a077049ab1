"""The one decoding loop. It sees token ids only, and with no draft it decodes plainly."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from blockdraft.draft.network import Draft
from blockdraft.inference.copying import History
from blockdraft.inference.costs import WIDTHS, Costs
from blockdraft.inference.lattice import Lattice
from blockdraft.inference.planner import Plan, Planner, Start
from blockdraft.inference.rules import Coupled
from blockdraft.inference.step import Outcome, Row, Stepper, can_graph
from blockdraft.inference.tree import Tree
from blockdraft.target.adapter import PREFILL_CHUNK, Target
from blockdraft.target.cache import Span
from blockdraft.target.trace import Trace

GRAPHED_CAPACITY = 1024  # room to spare, so that later requests can use the same graphs
SPECULATIVE_BATCH = 8  # with a block in each row, a few rows already fill a pass


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    seed: int = 0
    stops: Callable[[list[int]], bool] | None = None  # whether these new tokens are a whole answer


@dataclass
class Answer:
    index: int  # of its request
    request: Request
    room: int  # tokens that it may still take
    tokens: list[int] = field(default_factory=list)
    produced: list[int] = field(default_factory=list)  # by each verification pass
    ended: bool = False  # at an end token or a stop, not at a limit
    traces: list[Trace] = field(default_factory=list)  # one per pass, when recorded
    lattice: Lattice | None = None  # while it is being decoded, as is the history
    history: History | None = None

    @property
    def row(self) -> Row:
        anchor = len(self.request.prompt) + len(self.tokens) - 1
        return Row(anchor, self.request.seed % 2**63, self.room)

    @property
    def done(self) -> bool:
        return self.ended or self.room <= 0


@dataclass
class Decoder:
    """With a draft and no planner, each step verifies the draft's own chain, as engines do."""

    target: Target
    rule: Coupled
    draft: Draft | None = None
    planner: Planner | None = None
    record: tuple[int, ...] = ()  # taps to trace for training; only with no draft
    idle: Stepper | None = field(default=None, init=False)  # kept for its graphs

    def updates(self, requests: Sequence[Request], batch_size: int = 1) -> Iterator[Answer]:
        """Yield each answer whenever it grows. One that ends hands its row to a waiting request."""
        limit = self.target.shape.context_limit
        waiting = deque(
            Answer(index, request, min(request.max_new_tokens, limit - len(request.prompt)))
            for index, request in enumerate(requests)
        )
        if not waiting:
            return
        planner = self.planner
        if planner and planner.nodes is None and planner.costs is None:
            planner.costs = Costs.measure(self._new_stepper, self.block_size)
        overhang = max(self.block_size, WIDTHS[-1] if planner else 0)
        capacity = max(len(a.request.prompt) + a.room for a in waiting) + overhang
        rows = min(batch_size, len(waiting))
        if can_graph(self.target, rows, self.record):
            capacity += -capacity % GRAPHED_CAPACITY
        rows = min(rows, self.target.rows_that_fit(capacity))
        stepper = self._take_stepper(rows, capacity)
        try:
            yield from self._serve(waiting, rows, stepper)
        finally:  # a stream may be left unread
            self.idle = stepper if stepper.graphs else None

    def decode(self, requests: Sequence[Request], batch_size: int = 1) -> Iterator[Answer]:
        """Yield answers as they end."""
        return (answer for answer in self.updates(requests, batch_size) if answer.done)

    def answers(self, requests: Sequence[Request], batch_size: int = 1) -> list[Answer]:
        """All answers, in the order of their requests."""
        return sorted(self.decode(requests, batch_size), key=lambda answer: answer.index)

    @property
    def block_size(self) -> int:
        return self.draft.config.block_size if self.draft else 1

    def _new_stepper(self, rows: int, capacity: int) -> Stepper:
        shortlist = self.planner.shortlist if self.planner else None
        return Stepper(self.target, self.rule, (rows, capacity), self.draft, shortlist, self.record)

    def _take_stepper(self, rows: int, capacity: int) -> Stepper:
        idle, self.idle = self.idle, None
        if idle and idle.cache.rows >= rows and idle.cache.capacity >= capacity:
            return idle
        del idle
        return self._new_stepper(rows, capacity)

    def _serve(self, waiting: deque[Answer], rows: int, stepper: Stepper) -> Iterator[Answer]:
        active: list[Answer] = []
        while waiting or active:
            ended = next((row for row, answer in enumerate(active) if answer.done), len(active))
            if waiting and ended < rows:
                group = self._next_group(waiting, rows - ended if ended == len(active) else 1)
                self._prefill(group, ended, stepper)
                active[ended : ended + 1] = group
                yield from group
            elif ended < len(active):
                last = active.pop()
                if ended < len(active):
                    active[ended] = last
                    stepper.move(len(active), ended, last.row.anchor)
            else:
                self._step(active, stepper)
                yield from active

    def _next_group(self, waiting: deque[Answer], free_rows: int) -> list[Answer]:
        """Short prompts of one length share a pass."""
        length, group = len(waiting[0].request.prompt), [waiting.popleft()]
        most = min(free_rows, PREFILL_CHUNK[self.target.device.type] // length)
        while waiting and len(group) < most and len(waiting[0].request.prompt) == length:
            group.append(waiting.popleft())
        return group

    def _prefill(self, group: list[Answer], row: int, stepper: Stepper) -> None:
        prompts, planner = [answer.request.prompt for answer in group], self.planner
        drafting = not planner or planner.drafting
        outcomes = stepper.prefill(prompts, row, [answer.row for answer in group], drafting)
        for answer, prompt, outcome in zip(group, prompts, outcomes, strict=True):
            answer.history = History(prompt) if planner and planner.copying else None
            self._emit(answer, outcome)

    def _step(self, active: list[Answer], stepper: Stepper) -> None:
        trees, width = self._plan(active)
        drafting = not self.planner or self.planner.drafting
        outcomes = stepper.step(trees, [answer.row for answer in active], width, drafting)
        for answer, tree, outcome in zip(active, trees, outcomes, strict=True):
            answer.produced.append(self._emit(answer, outcome))
            if self.planner and self.planner.nodes is None:
                tree.learn(outcome.tokens)

    def _plan(self, active: list[Answer]) -> Plan:
        may_branch = not self.target.shape.is_recurrent
        starts = [Start(a.tokens[-1], a.room, a.lattice, a.history, may_branch) for a in active]
        if self.planner:
            return self.planner.plan(starts, self.rule.draws_chain)
        trees = [
            Tree.chain(anchor, lattice, self.rule.draws_chain) if lattice else Tree([anchor])
            for anchor, _, lattice, *_ in starts
        ]
        return Plan(trees, self.block_size)

    def _emit(self, answer: Answer, outcome: Outcome) -> int:
        """Append tokens up to the limit, an end token or a stop. Returns how many were taken."""
        before, stops = len(answer.tokens), answer.request.stops
        for token in outcome.tokens:
            if not answer.done:
                answer.tokens.append(token)
                answer.room -= 1
                answer.ended = token in self.target.stop_ids or bool(stops and stops(answer.tokens))
        answer.traces += [outcome.trace] if outcome.trace else []
        answer.lattice = outcome.lattice
        if answer.done:
            answer.lattice = answer.history = None
        elif answer.history:
            answer.history.extend(outcome.tokens)
        return len(answer.tokens) - before


@torch.no_grad()
def pass_seconds(target: Target, rows: int) -> float:
    """Time one plain pass over this many rows."""
    ids = torch.zeros(rows, 1, dtype=torch.long, device=target.device)
    span, cache, times = Span.at(0, [1] * rows, 1, target.device), target.new_cache(rows, 2), []
    for _ in range(3):
        begun = time.monotonic()
        target.logits(target(ids, span, cache)[0]).argmax(dim=-1).tolist()
        times.append(time.monotonic() - begun)
    return min(times)
