"""Tensors whose values are computed only where they are read.

While it loads a model, transformers stacks experts' weights, and we dequantize. For a large target
that takes hundreds of GB. Deferred tensors go through the same loading at no cost, and a few of
each parameter's values can then be read from the mapped files.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from blockdraft.quant.storage import QUANTIZED_PARTS, by_module, expanded, unpack

CPU = torch.device("cpu")
aten = torch.ops.aten
# These keep the values and their order, and change at most the shape or the dtype.
ORDER_KEEPING = (
    *(aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default),
    *(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default),
)


class Deferred(Tensor):
    """Any operation that it does not know computes its operands whole, so all are correct."""

    at: Callable[[Tensor], Tensor]  # the values at some indices of the flattened tensor
    whole: Callable[[], Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(
        cls, like: Tensor, at: Callable[[Tensor], Tensor], whole: Callable[[], Tensor]
    ) -> "Deferred":
        made = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=CPU)
        made.at = at
        made.whole = whole
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}

        def whole() -> Any:
            operands = tree_map_only(Deferred, lambda each: each.whole(), (args, options))
            return operation(*operands[0], **operands[1])

        def on_meta() -> Tensor:
            operands = tree_map_only(Tensor, sizes_alone, args)
            return operation(*operands, **{k: v for k, v in options.items() if k == "dtype"})

        first = args[0]
        if operation in ORDER_KEEPING:
            like = on_meta()
            return cls.of(like, lambda index: first.at(index).to(like.dtype), whole)
        if operation is aten.transpose.int:
            return cls.of(
                on_meta(), lambda index: transposed_at(first, *args[1:], index=index), whole
            )
        if operation in (aten.cat.default, aten.stack.default):
            like = on_meta()
            axis = (args[1] if len(args) > 1 else 0) % like.ndim
            is_stack = operation is aten.stack.default
            parts = [part.unsqueeze(axis) for part in first] if is_stack else first
            return cls.of(like, lambda index: joined_at(parts, axis, like, index), whole)
        if operation is aten.index.Tensor and first.ndim == 1 and args[1][0].dtype == torch.long:
            return first.at(args[1][0])
        return whole()


def sizes_alone(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def flat_index(coordinates: Sequence[Tensor], shape: torch.Size) -> Tensor:
    index = torch.zeros_like(coordinates[0])
    for coordinate, size in zip(coordinates, shape, strict=True):
        index = index * size + coordinate
    return index


def transposed_at(source: Deferred, first: int, second: int, *, index: Tensor) -> Tensor:
    shape = sizes_alone(source).transpose(first, second).shape
    coordinates = list(torch.unravel_index(index, shape))
    coordinates[first], coordinates[second] = coordinates[second], coordinates[first]
    return source.at(flat_index(coordinates, source.shape))


def joined_at(parts: Sequence[Tensor], axis: int, like: Tensor, index: Tensor) -> Tensor:
    coordinates = torch.unravel_index(index, like.shape)
    sizes = torch.tensor([part.shape[axis] for part in parts])
    ends = sizes.cumsum(0)
    owners = torch.bucketize(coordinates[axis].contiguous(), ends, right=True)
    values = torch.empty(index.shape, dtype=like.dtype)
    for owner in owners.unique().tolist():
        is_own = owners == owner
        own = [coordinate[is_own] for coordinate in coordinates]
        own[axis] -= ends[owner] - sizes[owner]
        part = parts[owner]
        values[is_own] = deferred(part).at(flat_index(own, part.shape)).to(like.dtype)
    return values


def deferred(tensor: Tensor) -> Deferred:
    if isinstance(tensor, Deferred):
        return tensor
    return Deferred.of(tensor, lambda index: tensor.flatten()[index], lambda: tensor)


def is_whole_weight(parts: Mapping[str, Tensor]) -> bool:
    """Whether a module's tensors are one matrix in FP8 or NVFP4, with its scales."""
    stored = parts.get("weight_packed", parts.get("weight"))
    if stored is None or stored.ndim != 2 or stored.dtype not in (torch.uint8, torch.float8_e4m3fn):
        return False
    return "weight_scale" in parts or "weight_scale_inv" in parts


def deferred_weight(parts: Mapping[str, Tensor], block: Sequence[int] | None) -> Deferred:
    """An FP8 or NVFP4 weight in bf16. A value takes dequantizing its row."""
    values_name = "weight_packed" if "weight_packed" in parts else "weight"
    scales_name = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"
    stored = parts[values_name]
    scales = parts[scales_name]
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    rows = len(stored)
    columns = stored.shape[-1] * (2 if stored.dtype == torch.uint8 else 1)

    def at(index: Tensor) -> Tensor:
        numbers = expanded(torch.arange(len(scales)), torch.Size([rows, 1]), block).expand(rows, 1)
        own = index // columns
        chosen = {values_name: stored[own], scales_name: scales[numbers[own, 0]]}
        values = unpack({**parts, **chosen}, block)
        return values[torch.arange(len(own)), index % columns].bfloat16()

    like = torch.empty(rows, columns, dtype=torch.bfloat16, device="meta")
    return Deferred.of(like, at, lambda: unpack(parts, block).bfloat16())


def deferred_tensors(
    tensors: Mapping[str, Tensor], block: Sequence[int] | None = None
) -> dict[str, Tensor]:
    """A checkpoint, as `dequantized` would give it. Other kinds of weights stay as they are."""
    found: dict[str, Tensor] = {}
    for prefix, parts in by_module(tensors).items():
        if is_whole_weight(parts):
            weight = deferred_weight(parts, block)
            parts = {name: each for name, each in parts.items() if name not in QUANTIZED_PARTS}
            parts["weight"] = weight
        found |= {prefix + name: deferred(each) for name, each in parts.items()}
    return found
