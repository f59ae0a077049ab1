"""Let a step end, and be saved, before SIGTERM or Ctrl-C takes effect."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ECHO_SECONDS = 1  # a launcher passes on the signal that a terminal has sent to all


@contextmanager
def deferred_stop() -> Iterator[list[float]]:
    """Yield the times at which a stop was asked for. A second Ctrl-C stops at once."""
    asked: list[float] = []

    def handle(number: int, _: Any) -> None:
        asked.append(time.monotonic())
        if number == signal.SIGINT and asked[-1] - asked[0] > ECHO_SECONDS:
            raise KeyboardInterrupt

    earlier = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
