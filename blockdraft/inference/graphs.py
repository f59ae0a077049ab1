"""CUDA graphs: a step is recorded once for each shape, and replayed with one launch."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., Any]  # from tensors to tensors, in any structure
Recordings = dict[Hashable, tuple[list[Tensor], Callable[[], Any]]]  # inputs, and their replay

KEPT_VARIANTS = 4  # a server's clients take turns with their ways of sampling


class Pool:
    """The memory in which all graphs on one device work. They never run at once.

    It lasts as long as the process. cuBLAS takes its workspace from the pool of the first graph,
    and later graphs go on using it (pytorch/pytorch#193402).
    """

    def __init__(self, device: torch.device) -> None:
        self.handle = torch.cuda.graph_pool_handle()
        self.captures = 0
        # torch frees a pool with its last graph, so one is kept. The first graph also makes the
        # random generator's tensors, which later ones must be able to write outside inference mode.
        self.keeper = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), self.capture(self.keeper):
            torch.zeros(1, device=device)

    @contextmanager
    def capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        self.captures += 1
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        recording = torch.cuda.graph(graph, pool=self.handle, capture_error_mode="thread_local")
        with without_garbage_collection(), recording:
            yield


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Garbage may hold an old graph or a Triton kernel. Destroying one calls CUDA, which spoils a
    capture (pytorch/pytorch#161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def pool_of(device: torch.device) -> Pool:
    return Pool(device)


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorded: Recordings = {}  # of the variant in use
        self.variants: dict[Hashable, Recordings] = {}  # the least recently used first

    def use(self, variant: Hashable) -> None:
        """Turn to the recordings of a variant, such as one way of sampling."""
        self.recorded = self.variants.pop(variant, {})
        self.variants[variant] = self.recorded
        if len(self.variants) > KEPT_VARIANTS:
            del self.variants[next(iter(self.variants))]

    def run(self, key: Hashable, step: Step, inputs: list[Tensor]) -> Any:
        """`key` names all that `step` reads on the host. The result holds until any graph runs."""
        key = key, *(tensor.shape for tensor in inputs)
        if key not in self.recorded:
            # A step changes the caches, so it cannot be tried out. Its real run is the warm-up,
            # and recording it afterwards runs nothing.
            buffers = [tensor.to(self.device, copy=True) for tensor in inputs]
            result = step(*buffers)
            self.recorded[key] = buffers, self.record(step, buffers)
            return result
        buffers, replay = self.recorded[key]
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        return replay()

    def record(self, step: Step, buffers: list[Tensor]) -> Callable[[], Any]:
        graph = torch.cuda.CUDAGraph()
        with pool_of(self.device).capture(graph):
            result = step(*buffers)

        def replay() -> Any:
            graph.replay()
            return result

        return replay
