"""CUDA graphs: a step is recorded once for each shape, and replayed with one launch."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., Any]  # from tensors to tensors, in any structure


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.warmed_up: set[Hashable] = set()
        self.recorded: dict[Hashable, tuple[list[Tensor], Callable[[], Any]]] = {}
        self.pool: Any = None
        self.variant: Hashable = None

    def keep_only(self, variant: Hashable) -> None:
        """Drop the recordings if they were made for another variant, such as another sampling."""
        if variant != self.variant:
            self.variant = variant
            self.warmed_up.clear()
            self.recorded.clear()
            self.pool = None

    def run(self, key: Hashable, step: Step, inputs: list[Tensor]) -> Any:
        """The result holds until the next call. `key` names all that `step` reads on the host."""
        key = key, *(tensor.shape for tensor in inputs)
        # A step changes the caches, so it cannot be tried out. Its first real run is the warm-up.
        if key not in self.warmed_up:
            self.warmed_up.add(key)
            return step(*(tensor.to(self.device) for tensor in inputs))
        if key not in self.recorded:
            buffers = [tensor.to(self.device, copy=True) for tensor in inputs]
            self.recorded[key] = buffers, self.record(step, buffers)
        buffers, replay = self.recorded[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        return replay()

    def record(self, step: Step, buffers: list[Tensor]) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        with torch.cuda.graph(graph, pool=self.pool, capture_error_mode="thread_local"):
            result = step(*buffers)
        self.pool = graph.pool()

        def replay() -> Any:
            graph.replay()
            return result

        return replay
