"""Frozen fp32 linear layers, packed once for an x86 CPU.

A CPU's default matmul repacks the weights in every call, which costs as much as the product when
a pass has only a block's few rows. And such a pass waits on memory: weights that were published in
16 bits are kept in 16, and converted to fp32 as they are multiplied. Our own kernel does that where
it can be compiled, and FBGEMM's elsewhere.

torch promises nothing about the operators of FBGEMM and oneDNN that are called here. So
pyproject.toml allows only the releases between two on which `.ci/versions` has tested them.
"""

import os
import platform

import torch
from torch import Tensor, nn

from blockdraft.target.compiled.library import kernels
from blockdraft.target.compiled.linear import CompiledLinear

TYPICAL_ROWS = 16
FP32_ROUNDING = 2.0**-25
# oneDNN and torch's wrapper of it each keep the kernels of 1,024 shapes, at about 0.6 MB a shape,
# and every length of a prompt is a new shape. A decoding loop needs only a few dozen.
CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
CACHED_SHAPES = 128


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        for name in CACHE_VARIABLES:  # each is read at its cache's first use
            os.environ.setdefault(name, str(CACHED_SHAPES))
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


class HalfLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)
        self.product = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product(inputs, self.packed)


def has_fbgemm() -> bool:
    is_engine = torch.backends.quantized.engine in ("x86", "fbgemm")
    return is_engine and hasattr(torch.ops.quantized, "linear_prepack_fp16")


def fits_half(weight: Tensor) -> bool:
    """Whether fp16 holds these weights to within fp32's own rounding error."""
    return bool(weight.dist(weight.half()) <= FP32_ROUNDING * weight.norm())


def packed_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Module:
    can_pack = (
        weight.is_cpu
        and weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and platform.machine() in ("x86_64", "AMD64")
    )
    weight = weight.detach()
    if bias is not None:
        bias = bias.detach()
    if can_pack:
        if library := kernels():
            return CompiledLinear(library, weight.half() if fits_half(weight) else weight, bias)
        if has_fbgemm() and fits_half(weight):
            return HalfLinear(weight, bias)
        return PackedLinear(weight, bias)
    plain = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    plain.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        plain.bias = nn.Parameter(bias, requires_grad=False)
    return plain


def packed(module: nn.Module) -> nn.Module:
    """Swap the linear layers in `module` that gain from packing."""
    if type(module) is nn.Linear:
        swapped = packed_linear(module.weight, module.bias)
        return module if type(swapped) is nn.Linear else swapped
    for name, child in module.named_children():
        setattr(module, name, packed(child))
    return module
