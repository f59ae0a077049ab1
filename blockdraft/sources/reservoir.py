"""A uniform sample of a stream whose length is not known, in bounded memory."""

import heapq
import random
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Reservoir(Generic[Item]):
    """Each item draws a lot, and the highest lots stay. It can be drawn before the item is made."""

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = size
        self.random = random.Random(seed)
        self.heap: list[tuple[float, int, Item]] = []
        self.offered = 0
        self.wanted = 0
        self.lot = 0.0

    def wants_next(self) -> bool:
        self.offered += 1
        self.lot = self.random.random()
        is_wanted = len(self.heap) < self.size or self.lot > self.heap[0][0]
        if is_wanted:
            self.wanted += 1
        return is_wanted

    def put(self, item: Item) -> None:
        """The item that `wants_next` asked for."""
        heapq.heappush(self.heap, (self.lot, self.offered, item))
        if len(self.heap) > self.size:
            heapq.heappop(self.heap)

    def offer(self, item: Item) -> None:
        if self.wants_next():
            self.put(item)

    def estimated_count(self) -> float:
        """Of the items that could have been put. Where not all could, the lowest lot tells."""
        if len(self.heap) < self.size:
            return len(self.heap)
        return min(self.offered, (self.size - 1) / (1 - self.heap[0][0]))

    def items(self) -> list[Item]:
        """Shuffled, so that any first ones are a uniform sample too."""
        return [item for _, _, item in sorted(self.heap, reverse=True)]
