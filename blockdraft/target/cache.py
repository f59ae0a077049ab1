"""The KV cache: a row for each sequence, or one flat row in which each has a range of slots.

In both, to roll back is to write at an earlier position.
"""

import math
import mmap
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from blockdraft.devices import send
from blockdraft.target.flash import Segments

MOVED_AT_ONCE = 2048  # slots, which bounds the memory that a move takes

State = dict[int, list[Tensor]]  # of one sequence's recurrent layers


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On the CPU. A page takes memory, and the time to clear it, only once it is written."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":
        # With huge pages, which Debian gives by default, each head's first token would take 2 MB.
        with suppress(OSError):  # a kernel without them
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


@dataclass(frozen=True)
class Span:
    """Where the tokens of one pass lie in a cache. A tree's nodes may share a position."""

    rows: slice
    slots: Tensor  # [batch, width], consecutive
    positions: Tensor  # [batch, width]
    end: int  # past the last slot of any sequence, from its first; known without asking the device
    ancestors: Tensor | None = None  # [batch, width, width]: what each node of a tree sees
    segments: Segments | None = None  # if the one row of the pass holds several sequences

    @classmethod
    def at(cls, row: int, starts: Sequence[int], width: int, device: torch.device) -> "Span":
        """`width` tokens from each start, in consecutive rows from `row` on."""
        slots = send(torch.tensor(starts)[:, None] + torch.arange(width), device)
        return cls(slice(row, row + len(starts)), slots, slots, max(starts) + width)

    @property
    def first_slots(self) -> Tensor:
        """Where each row's sequence has its position 0. [batch]"""
        return self.slots[:, 0] - self.positions[:, 0]


class KVCache:
    """One row per sequence. Readers mask by position, so rejected entries are never erased."""

    def __init__(self, rows: int, capacity: int, is_lazy: bool = False) -> None:
        """If `is_lazy`, a CPU spends nothing on the slots that are never written."""
        self.is_lazy = is_lazy
        self.rows = rows
        self.capacity = capacity
        self.layers: dict[int, list[Tensor]] = {}  # keys and values: [rows, heads, capacity, dim]
        self.pools: list[Tensor] = []  # the same memory, with a first axis over like tensors
        self.states: dict[int, list[Tensor]] = {}  # of recurrent layers, each [rows, ..]
        # What the last pass would make of them, given how many of its tokens stand in each row.
        self.pending: dict[int, Callable[[Tensor | None], list[Tensor]]] = {}

    def alike(self, rows: int, capacity: int, is_lazy: bool = False) -> "KVCache":
        """An empty cache for the same layers, pooled so that one copy moves a token in all."""
        cache = type(self)(rows, capacity, is_lazy)
        stored = [tensor for tensors in self.layers.values() for tensor in tensors]
        shapes = Counter((tensor.shape[1], tensor.shape[3]) for tensor in stored)
        for (heads, dim), count in shapes.items():
            cache.pools.append(cache._new_pool(stored[0], count, heads, dim))
        views = dict(zip(shapes, map(iter, cache.pools), strict=True))
        for layer, tensors in self.layers.items():
            cache.layers[layer] = [next(views[each.shape[1], each.shape[3]]) for each in tensors]
        return cache

    def resized(self, rows: int, capacity: int) -> "KVCache":
        """A cache of another size, with as much of this one's content as fits."""
        cache = self.alike(rows, capacity)
        kept_rows = min(rows, self.rows)
        length = min(capacity, self.capacity)
        for layer, tensors in self.layers.items():
            for new, old in zip(cache.layers[layer], tensors, strict=True):
                new[:kept_rows, :, :length] = old[:kept_rows, :, :length]
        for layer, states in self.states.items():
            cache.states[layer] = [old.new_zeros(rows, *old.shape[1:]) for old in states]
            for new, old in zip(cache.states[layer], states, strict=True):
                new[:kept_rows] = old[:kept_rows]
        return cache

    def grown(self, rows: int, capacity: int, lengths: list[int]) -> "KVCache":
        """A lazy cache of another size, with so many tokens of each of the first rows."""
        cache = self.alike(rows, capacity, is_lazy=True)
        for row, length in enumerate(lengths):
            if not length:
                continue
            length = min(length, self.capacity)  # a ring holds fewer
            for layer, tensors in self.layers.items():
                for new, old in zip(cache.layers[layer], tensors, strict=True):
                    new[row, :, :length] = old[row, :, :length]
            cache.set_state(row, self.state_of(row))
        return cache

    def add_layer(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Make room for keys and values like these, each [batch, heads, width, dim]."""
        self.layers[layer] = [
            self._new_pool(new, 1, new.shape[1], new.shape[3])[0] for new in (keys, values)
        ]
        self.pools += [stored[None] for stored in self.layers[layer]]

    def _new_pool(self, like: Tensor, count: int, heads: int, dim: int) -> Tensor:
        shape = count, self.rows, heads, self.capacity, dim
        if self.is_lazy and like.is_cpu:
            return lazy_zeros(shape, like.dtype)
        return like.new_zeros(shape)

    def write(self, layer: int, span: Span, keys: Tensor, values: Tensor) -> None:
        """Store keys and values, each [batch, heads, width, dim]."""
        if layer not in self.layers:
            self.add_layer(layer, keys, values)
        index = span.slots[:, None, :, None]
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored[span.rows].scatter_(2, index.expand_as(new), new)

    def read(self, layer: int, span: Span) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        return keys[span.rows, :, : span.end], values[span.rows, :, : span.end]

    def keep(self, span: Span, counts: Tensor | None = None) -> None:
        """Move recurrent states past the first tokens of the last pass; by default, past all."""
        while self.pending:
            layer, after = self.pending.popitem()
            found = after(counts)
            if layer not in self.states:
                self.states[layer] = [new.new_zeros(self.rows, *new.shape[1:]) for new in found]
            for stored, new in zip(self.states[layer], found, strict=True):
                stored[span.rows] = new

    def reorder(self, span: Span, order: Tensor) -> None:
        """Put these nodes of a tree first, in this order. [batch, count]"""
        rows = torch.arange(span.rows.start, span.rows.stop, device=order.device)[:, None]
        sources = span.slots.gather(1, order)
        destinations = span.slots[:, : order.shape[1]]
        for pool in self.pools:
            pool[:, rows, :, destinations] = pool[:, rows, :, sources]

    def move(self, source: int, destination: int, length: int) -> None:
        """Give a sequence another row, so that the rows in use stay consecutive."""
        for pool in self.pools:
            pool[:, destination, :, :length] = pool[:, source, :, :length]
        for state in (state for states in self.states.values() for state in states):
            state[destination] = state[source]

    def swap(self, first: int, second: int, first_length: int, second_length: int) -> None:
        """Exchange the rows of two sequences."""
        held = [each.clone() for each in self.slots_of(first, 0, first_length)]
        state = self.state_of(first)
        self.move(second, first, second_length)
        for stored, own in zip(self.slots_of(second, 0, first_length), held, strict=True):
            stored.copy_(own)
        self.set_state(second, state)

    def slots_of(self, row: int, start: int, stop: int) -> list[Tensor]:
        """A view of each pool. [tensors, heads, slots, dim]"""
        return [pool[:, row, :, start:stop] for pool in self.pools]

    def state_of(self, row: int) -> State:
        """A copy."""
        return {layer: [each[row].clone() for each in own] for layer, own in self.states.items()}

    def set_state(self, row: int, state: State) -> None:
        for layer, found in state.items():
            if layer not in self.states:
                self.states[layer] = [new.new_zeros(self.rows, *new.shape) for new in found]
            for stored, new in zip(self.states[layer], found, strict=True):
                stored[row] = new

    def state_bytes(self) -> int:
        return sum(state[0].nbytes for states in self.states.values() for state in states)

    def bytes_per_token(self) -> int:
        return sum(pool.nbytes for pool in self.pools) // (self.rows * self.capacity)

    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self.pools) + self.rows * self.state_bytes()


class FlatCache(KVCache):
    """One row for all sequences, so that each takes only the slots that it can come to fill.

    A span's slots count from the row's start. Only flash attention reads it.
    """

    def _new_pool(self, like: Tensor, count: int, heads: int, dim: int) -> Tensor:
        """In memory a token's heads lie together, as the kernel has them."""
        return like.new_zeros(count, self.rows, self.capacity, heads, dim).transpose(2, 3)

    def write(self, layer: int, span: Span, keys: Tensor, values: Tensor) -> None:
        if layer not in self.layers:
            self.add_layer(layer, keys, values)
        for stored, new in zip(self.read(layer, span), (keys, values), strict=True):
            stored[span.slots] = new.transpose(1, 2)

    def read(self, layer: int, span: Span) -> tuple[Tensor, Tensor]:
        """All slots. [capacity, heads, dim] each"""
        keys, values = self.layers[layer]
        return keys[0].transpose(0, 1), values[0].transpose(0, 1)

    def reorder(self, span: Span, order: Tensor) -> None:
        sources = span.slots.gather(1, order)
        destinations = span.slots[:, : order.shape[1]]
        for pool in self._by_slot():
            pool[:, destinations] = pool[:, sources]

    def move(self, source: int, destination: int, length: int) -> None:
        """Copy slots. The two ranges may overlap only if the destination is the lower one."""
        for pool in self._by_slot():
            for done in range(0, length, MOVED_AT_ONCE):
                count = min(MOVED_AT_ONCE, length - done)
                moved = pool.narrow(1, source + done, count)
                if abs(source - destination) < count:
                    moved = moved.clone()
                pool.narrow(1, destination + done, count).copy_(moved)

    def _by_slot(self) -> list[Tensor]:
        """[tensors, capacity, heads, dim] each"""
        return [pool[:, 0].transpose(1, 2) for pool in self.pools]
