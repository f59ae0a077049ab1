"""Admission: how large the KV cache is, and when a waiting request gets its place there.

A request is admitted with room for its longest possible answer. Only plain decoding over a flat
cache that is short of memory gives it less, and more as its answer grows. If there is no more, the
sequence is preempted: it waits again, and its tokens so far are prefilled anew.
"""

from collections import deque
from heapq import nlargest
from operator import attrgetter

from blockdraft.inference.flat_runner import FlatRunner
from blockdraft.inference.prefill import (
    WORTH_WAITING,
    Prefill,
    could_copy_more,
    take_group,
    with_best_source,
)
from blockdraft.inference.runner import ModelRunner, graphed_rows, power_of_two
from blockdraft.inference.sequence import Sequence
from blockdraft.target.adapter import PREFILL_CHUNK, device_kind
from blockdraft.target.packing import TILE

FEWEST_SLOTS = 4096  # with room to spare, later requests can use the same cache and graphs
# A prefill stalls every row. So it waits until one row in this many has finished, or some steps.
ROWS_PER_NEWCOMER = 16
MOST_WAITED_STEPS = 32
WORTH_COPYING = WORTH_WAITING  # tokens of a shared prefix; fewer are computed again
WORTH_COMPACTING = 0.125  # the share of the slots that lie in gaps too small for the next request
GROWTH = 1024  # tokens of an answer that get their slots at once
KEPT_FOR_GROWTH = 0.15  # the share of the slots that newcomers then leave free


class RowAdmission:
    """For a cache whose rows are all as long as the longest sequence."""

    def __init__(self, runner: ModelRunner, width: int) -> None:
        """`width` is the most nodes in a tree. They take slots, also past the answer's end."""
        self.runner = runner
        self.width = width
        self.row_limit = 0  # how many rows the cache was reserved for
        self.is_sized = True  # false from a submission until the cache is sized for it

    def admit(
        self, waiting: deque[Sequence], running: list[Sequence], max_batch_size: int
    ) -> list[Prefill]:
        """Take those to prefill now, and copy what they share with running sequences."""
        if not self.is_sized:
            self._reserve(waiting, running, max_batch_size)
        free_rows = self.row_limit - len(running)
        if not (waiting and self.is_sized and free_rows > 0):
            return []
        prefills = take_group(waiting, running, free_rows, self.runner.target, self.runner.window)
        for row, prefill in enumerate(prefills, len(running)):
            if prefill.source is not None:
                self.runner.move(running.index(prefill.source), row, prefill.cached)
        return prefills

    def grow(self, running: list[Sequence]) -> list[Sequence]:
        """A row has room for the whole answer, so none is preempted."""
        return []

    def _reserve(
        self, waiting: deque[Sequence], running: list[Sequence], max_batch_size: int
    ) -> None:
        """If the running sequences would no longer fit beside a long newcomer, it waits until
        enough of them have finished."""
        runner = self.runner
        sequences = [*running, *waiting]
        rows = min(max_batch_size, len(sequences))
        capacity = max(each.max_length for each in sequences) + self.width
        capacity = runner.round_capacity(rows, capacity)
        if rows > runner.cache.rows or capacity > runner.cache.capacity:
            rows = min(rows, runner.target.rows_that_fit(capacity, runner.cache.nbytes()))
        if rows >= len(running):
            runner.reserve(rows, capacity, keep_content=bool(running))
            self.row_limit = rows
            self.is_sized = True


class FlatAdmission:
    """For a flat cache, in which each sequence gets a range of slots as long as it needs."""

    def __init__(self, runner: FlatRunner, width: int) -> None:
        self.runner = runner
        self.width = width
        self.spare = max(TILE, 1 + width)  # the first slots, which padding writes to
        self.may_preempt = width == 1  # a prefill in place of a tree's pass would skew acceptance
        self.is_sized = True
        self.fills_memory = False  # whether the cache is smaller than was wanted
        self.waited_steps = 0  # since no more could be admitted
        self.rows_then = 0

    def admit(
        self, waiting: deque[Sequence], running: list[Sequence], max_batch_size: int
    ) -> list[Prefill]:
        """Take those to prefill now, and copy what they share with running sequences."""
        if not waiting:
            return []
        if not self.is_sized or not running:
            self._reserve(waiting, running, max_batch_size)
        finished = max(0, self.rows_then - len(running))
        has_free_rows = (finished + 1) * ROWS_PER_NEWCOMER > len(running)
        if not has_free_rows and self.waited_steps < MOST_WAITED_STEPS:
            self.waited_steps += 1
            return []

        prefills = self._take(waiting, running, max_batch_size)
        for sequence, cached, source in prefills:
            if source is not None:
                self.runner.copy_slots(source.slots.start, sequence.slots.start, cached)
        if prefills:
            self.waited_steps = MOST_WAITED_STEPS  # more may follow at once
        else:
            self.waited_steps = 0
            self.rows_then = len(running)
        return prefills

    def grow(self, running: list[Sequence]) -> list[Sequence]:
        """Move those that have filled their slots to larger ranges. Returns those that get none."""
        preempted: list[Sequence] = []
        for sequence in running if self.may_preempt else ():
            if sequence.anchor_position < len(sequence.slots):
                continue
            if not self._place(sequence, [each for each in running if each not in preempted]):
                preempted.append(sequence)
                sequence.slots = range(0)
        return preempted

    def _take(
        self, waiting: deque[Sequence], running: list[Sequence], max_batch_size: int
    ) -> list[Prefill]:
        """In their order, as many as have a row and slots, and fit into one pass."""
        room = PREFILL_CHUNK[device_kind(self.runner.device)]
        placed = list(running)
        group: list[Prefill] = []
        while waiting and len(placed) < max_batch_size:
            prefill = with_best_source(waiting[0], running, WORTH_COPYING)
            if group and (prefill.uncached > room or could_copy_more(prefill, group[0])):
                break
            if self._crowds(prefill.sequence, placed) or not self._place(prefill.sequence, placed):
                break
            placed.append(waiting.popleft())
            group.append(prefill)
            room -= prefill.uncached
        return group

    def _crowds(self, sequence: Sequence, placed: list[Sequence]) -> bool:
        """Whether one that may grow would leave too little room for it and the others to do so."""
        if not placed or self._size(sequence) == self._full_size(sequence):
            return False
        free = sum(map(len, self._gaps(placed))) - self._size(sequence)
        return free < KEPT_FOR_GROWTH * self.runner.cache.capacity

    def _place(self, sequence: Sequence, placed: list[Sequence]) -> bool:
        """Give it the start of the smallest gap that holds it, if there is one.

        If it is among the placed ones, its own range counts as free, and its content moves along.
        """
        size = self._size(sequence)
        others = [each for each in placed if each is not sequence]
        fitting = [gap for gap in self._gaps(others) if len(gap) >= size]
        if not fitting:
            free = sum(map(len, self._gaps(placed)))
            if free < max(size, WORTH_COMPACTING * self.runner.cache.capacity):
                return False
            self._compact(placed)
            fitting = self._gaps(others)[-1:]
        self._move(sequence, min(fitting, key=len)[:size])
        return True

    def _move(self, sequence: Sequence, slots: range) -> None:
        if sequence.slots and sequence.held_tokens and sequence.slots.start != slots.start:
            self.runner.copy_slots(sequence.slots.start, slots.start, sequence.held_tokens)
        sequence.slots = slots

    def _gaps(self, placed: list[Sequence]) -> list[range]:
        taken = sorted((each.slots for each in placed), key=attrgetter("start"))
        starts = [self.spare, *(slots.stop for slots in taken)]
        stops = [*(slots.start for slots in taken), self.runner.cache.capacity]
        return list(map(range, starts, stops))

    def _compact(self, placed: list[Sequence]) -> None:
        """Move all sequences down, so that the gaps become one."""
        start = self.spare
        for sequence in sorted(placed, key=attrgetter("slots.start")):
            self._move(sequence, range(start, start + len(sequence.slots)))
            start = sequence.slots.stop

    def _full_size(self, sequence: Sequence) -> int:
        return sequence.max_length + self.width

    def _size(self, sequence: Sequence) -> int:
        """The slots that it gets now."""
        if not (self.may_preempt and self.fills_memory):
            return self._full_size(sequence)
        return self._full_size(sequence) - max(0, sequence.remaining_tokens - GROWTH)

    def _reserve(
        self, waiting: deque[Sequence], running: list[Sequence], max_batch_size: int
    ) -> None:
        """Room for a batch of the longest sequences at hand, or for what the memory allows.

        While sequences run, the cache grows only if the new one fits beside the old.
        """
        runner = self.runner
        sizes = nlargest(max_batch_size, map(self._full_size, (*running, *waiting)))
        rows = graphed_rows(max(len(sizes), len(running)))
        wanted = self.spare + sum(sizes)
        least = self.spare + sizes[0]
        capacity = runner.cache.capacity
        if not capacity or (least > capacity and not running):
            self.fills_memory = False

        if wanted > capacity and not self.fills_memory:
            if not running:
                runner.close()  # so that its memory counts as free
            fitting = runner.slots_that_fit(rows, self.width)
            self.fills_memory = fitting < wanted
            roomy = power_of_two(max(wanted, FEWEST_SLOTS))
            capacity = max(min(fitting, roomy), capacity if running else least)
        runner.reserve(rows, capacity, keep_content=bool(running))
        self.is_sized = True
