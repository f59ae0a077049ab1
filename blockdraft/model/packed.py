"""Frozen linear layers in oneDNN's own weight layout.

A CPU's default matmul repacks the weights in every call, which costs as much as the product when
a pass has only a block's few rows. Packing once makes such a pass nearly as cheap as one token's.
"""

import platform

import torch
from torch import Tensor, nn

TYPICAL_ROWS = 16


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), TYPICAL_ROWS)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def packed(module: nn.Module) -> nn.Module:
    """Swap the linear layers in `module` that gain from packing: fp32 ones on an x86 CPU."""
    if type(module) is nn.Linear:
        gains = (
            module.weight.is_cpu
            and module.weight.dtype == torch.float32
            and torch.backends.mkldnn.is_available()
            and platform.machine() in ("x86_64", "AMD64")
        )
        return PackedLinear(module) if gains else module
    for name, child in module.named_children():
        setattr(module, name, packed(child))
    return module
