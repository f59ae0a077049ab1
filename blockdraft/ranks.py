"""What the processes of one job tell each other. Every rank must make the same calls in order."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from blockdraft.errors import InputError

Value = TypeVar("Value")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(items: Sequence[Value]) -> Sequence[Value]:
    """This rank's items."""
    return items[rank() :: count()]


def gather(value: Value) -> list[Value]:
    values = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def concatenate(items: list[Value]) -> list[Value]:
    """Every rank's items, rank by rank."""
    return [item for each in gather(items) for item in each]


def scatter(make: Callable[[], list[Value]]) -> Value:
    """Hand out one value to each rank, from a list that the main rank makes."""
    if count() == 1:
        return make()[0]
    received: list[Any] = [None]
    dist.scatter_object_list(received, make() if rank() == 0 else None, src=0)
    return received[0]


def on_each(work: Callable[[], Value]) -> list[Value]:
    """Every rank's result. Bad input or a failed write on any rank is raised on all."""
    outcome: Value | InputError | OSError
    try:
        outcome = work()
    except (InputError, OSError) as error:
        outcome = error
    results = []
    for each in gather(outcome):
        if isinstance(each, InputError | OSError):
            raise each
        results.append(each)
    return results


def on_main(work: Callable[[], Value]) -> Value:
    """The main rank's result or error, on all ranks."""
    results: list[Any] = on_each(work if rank() == 0 else lambda: None)
    return results[0]


def total(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place."""
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def broadcast(tensor: Tensor, source: int = 0) -> Tensor:
    if count() > 1:
        dist.broadcast(tensor, source)
    return tensor


def anyone(flag: bool, device: torch.device) -> bool:
    return flag if count() == 1 else bool(total(torch.tensor(int(flag), device=device)))


def full_tensor(tensor: Tensor) -> Tensor:
    """Of one that may be sharded by rows, as a DTensor. All ranks must ask together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def split_like(tensor: Tensor, model: Tensor) -> Tensor:
    """A copy of a tensor that every rank has, laid out as `model` is."""
    tensor = tensor.to(model.device, model.dtype, copy=True)
    if isinstance(model, DTensor):
        return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
    return tensor
