"""The KV cache, with a row for each sequence. To roll back is to write at an earlier position."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Span:
    """Where the tokens of one pass lie in a cache. A tree's nodes may share a position."""

    rows: slice
    slots: Tensor  # [batch, width], consecutive
    positions: Tensor  # [batch, width]
    end: int  # past the last slot, known without asking the device
    ancestors: Tensor | None = None  # [batch, width, width]: what each node of a tree sees

    @classmethod
    def at(cls, row: int, starts: Sequence[int], width: int, device: torch.device) -> "Span":
        """`width` tokens from each start, in consecutive rows from `row` on."""
        slots = (torch.tensor(starts)[:, None] + torch.arange(width)).to(device)
        return cls(slice(row, row + len(starts)), slots, slots, max(starts) + width)


class KVCache:
    """One row per sequence. Readers mask by position, so rejected entries are never erased."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows = rows
        self.capacity = capacity
        self.layers: dict[int, list[Tensor]] = {}  # keys and values: [rows, heads, capacity, dim]
        self.pools: list[Tensor] = []  # the same memory, with a first axis over like tensors
        self.states: dict[int, list[Tensor]] = {}  # of recurrent layers, each [rows, ..]
        # What the last pass would make of them, given how many of its tokens stand in each row.
        self.pending: dict[int, Callable[[Tensor | None], list[Tensor]]] = {}

    def alike(self, rows: int, capacity: int) -> "KVCache":
        """An empty cache for the same layers, pooled so that one copy moves a token in all."""
        cache = KVCache(rows, capacity)
        stored = [tensor for tensors in self.layers.values() for tensor in tensors]
        shapes = Counter((tensor.shape[1], tensor.shape[3]) for tensor in stored)
        for (heads, dim), count in shapes.items():
            cache.pools.append(stored[0].new_zeros(count, rows, heads, capacity, dim))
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

    def add_layer(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Make room for keys and values like these, each [batch, heads, width, dim]."""
        self.layers[layer] = [
            new.new_zeros(self.rows, new.shape[1], self.capacity, new.shape[3])
            for new in (keys, values)
        ]
        self.pools += [stored[None] for stored in self.layers[layer]]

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

    def state_bytes(self) -> int:
        return sum(state[0].nbytes for states in self.states.values() for state in states)

    def bytes_per_token(self) -> int:
        return sum(pool.nbytes for pool in self.pools) // (self.rows * self.capacity)
