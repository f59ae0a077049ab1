"""Work that gives way to a more urgent one: its thread waits before each of torch's operators.

So it stops within one operator, in a backward pass too, and later goes on with nothing lost.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

Wait = Callable[[], None]  # returns once the work may go on

current_wait: ContextVar[Wait | None] = ContextVar("current_wait", default=None)


class WaitBeforeOperators(TorchDispatchMode):
    def __init__(self, wait: Wait) -> None:
        super().__init__()
        self.wait = wait

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.wait()
        return func(*args, **(kwargs or {}))

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise torch.compile would be off in every thread."""
        return True


@contextmanager
def yielding(wait: Wait) -> Iterator[None]:
    """For this thread alone. It must hold no lock around a torch operator."""
    token = current_wait.set(wait)
    try:
        with WaitBeforeOperators(wait):
            yield
    finally:
        current_wait.reset(token)


def yield_point() -> None:
    """For a long loop that calls no torch operator. Outside `yielding` it does nothing."""
    if (wait := current_wait.get()) is not None:
        wait()
