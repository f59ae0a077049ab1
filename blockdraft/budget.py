"""A time budget. Each stage turns its part into a count, which alone decides the result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Budget:
    minutes: float | None
    """What the user asked for. None sets no limit."""
    start: float = field(default_factory=time.monotonic)

    def left(self) -> float:
        """Seconds until the budget ends."""
        if self.minutes is None:
            return float("inf")
        return self.start + 60 * self.minutes - time.monotonic()

    def less(self, seconds: float) -> "Budget":
        """The same budget, ending earlier."""
        return Budget(self.minutes, self.start - seconds)

    def exceeds(self, minutes: float | None) -> bool:
        """Whether this is more time than a stored count was made for."""
        return self.minutes is not None and self.minutes > (minutes or 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave a download out of the budget."""
        begun = time.monotonic()
        yield
        self.start += time.monotonic() - begun
