"""Work that gives way to a more urgent one: its thread waits before each call of torch.

A backward pass is one call, so it also waits before it reads each saved tensor. The work thus stops
within about one operator, and later goes on with nothing lost.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

Wait = Callable[[], None]  # returns once the work may go on

current_wait: ContextVar[Wait | None] = ContextVar("current_wait", default=None)


class WaitBeforeCalls(TorchFunctionMode):
    def __init__(self, wait: Wait) -> None:
        self.wait = wait

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.wait()
        return func(*args, **(kwargs or {}))


@contextmanager
def yielding(wait: Wait) -> Iterator[None]:
    """For this thread alone. It must hold no lock around a call of torch."""

    def unpack(saved: Tensor) -> Tensor:
        wait()
        return saved

    token = current_wait.set(wait)
    try:
        with WaitBeforeCalls(wait), saved_tensors_hooks(Tensor.detach, unpack):
            yield
    finally:
        current_wait.reset(token)


def yield_point() -> None:
    """For a long loop that does not call torch. Outside `yielding` it does nothing."""
    if (wait := current_wait.get()) is not None:
        wait()
