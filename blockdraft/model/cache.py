"""Keys and values, allocated once. To roll back is to write at an earlier position."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Span:
    """Where the tokens of one pass lie in a cache."""

    rows: slice
    positions: Tensor  # [batch, width]
    end: int  # one past the last position, known without asking the device

    @classmethod
    def at(cls, row: int, starts: Sequence[int], width: int, device: torch.device) -> "Span":
        """`width` tokens from each start, in consecutive rows from `row` on."""
        positions = torch.tensor(starts)[:, None] + torch.arange(width)
        return cls(slice(row, row + len(starts)), positions.to(device), max(starts) + width)


class KVCache:
    """One row per sequence. Readers mask by position, so rejected entries are never erased."""

    def __init__(self, rows: int, capacity: int) -> None:
        self.rows, self.capacity = rows, capacity
        self.layers: dict[int, list[Tensor]] = {}  # keys and values: [rows, heads, capacity, dim]

    def write(self, layer: int, span: Span, keys: Tensor, values: Tensor) -> None:
        """Store keys and values, each [batch, heads, width, dim]."""
        if layer not in self.layers:
            self.layers[layer] = [
                new.new_zeros(self.rows, new.shape[1], self.capacity, new.shape[3])
                for new in (keys, values)
            ]
        index = span.positions[:, None, :, None]
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored[span.rows].scatter_(2, index.expand_as(new), new)

    def read(self, layer: int, span: Span) -> tuple[Tensor, Tensor]:
        keys, values = self.layers[layer]
        return keys[span.rows, :, : span.end], values[span.rows, :, : span.end]

    def move(self, source: int, destination: int, length: int) -> None:
        """Give a sequence another row, so that the rows in use stay consecutive."""
        for tensors in self.layers.values():
            for stored in tensors:
                stored[destination, :, :length] = stored[source, :, :length]

    def bytes_per_token(self) -> int:
        total = sum(stored.nbytes for tensors in self.layers.values() for stored in tensors)
        return total // (self.rows * self.capacity)
