"""The one layer that knows of low precision."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from blockdraft.quant.emulation import Emulation, Role
from blockdraft.quant.kernels import Matmul
from blockdraft.quant.storage import as_stored


@dataclass(frozen=True)
class QuantConfig:
    """How one linear layer computes."""

    emulation: Emulation
    kernel: Matmul | None = None  # without one, the emulation runs
    stored_as_nvfp4: bool = False  # the forward sees the weights that an export would hold
    levelled: bool = False  # each row of the input is scaled to one size for the matmul

    def __str__(self) -> str:
        if self.stored_as_nvfp4:
            return f"{self.emulation.format} on NVFP4 weights"
        return self.emulation.format


def padded(matrix: Tensor, multiple: int) -> Tensor:
    """Pad both sizes to a multiple with zeros, which change no scale and no product."""
    rows, columns = (-size % multiple for size in matrix.shape)
    return pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


@cache
def rounding(on_gpu: bool) -> Callable[[Tensor], Tensor]:
    """`as_stored`, compiled on a GPU, where its passes would cost more than the matmul."""
    return torch.compile(as_stored) if on_gpu else as_stored


class QuantizedLinear(nn.Linear):
    """Shares a linear layer's own weights, which stay in high precision.

    With no gradient, as in validation, it computes as the saved draft will: unquantized.
    """

    def __init__(self, source: nn.Linear, config: QuantConfig) -> None:
        super().__init__(source.in_features, source.out_features, device="meta")
        self.weight = source.weight
        self.bias = source.bias
        self.config = config
        self.enabled = True
        self.watcher: Callable[[Role, Tensor], None] | None = None  # sees the matmul's operands

    def forward(self, inputs: Tensor) -> Tensor:
        config = self.config
        weight = self.weight.view_as(self.weight)
        if config.stored_as_nvfp4:  # the gradient passes straight through the rounding
            rounded = rounding(weight.is_cuda)(weight.detach())
            weight = rounded + (weight - weight.detach())
        if not (self.enabled and torch.is_grad_enabled()):
            return linear(inputs, weight, self.bias)
        device = inputs.device.type
        dtype = torch.bfloat16 if torch.is_autocast_enabled(device) else weight.dtype
        rows = inputs.flatten(0, -2).to(dtype)
        if config.levelled:
            levels = rows.detach().abs().mean(dim=1, keepdim=True)
            levels = torch.where(levels > 0, levels, 1)
            outputs = self._product(rows / levels, weight.to(dtype)) * levels
        else:
            outputs = self._product(rows, weight.to(dtype))
        outputs = outputs.unflatten(0, inputs.shape[:-1]).to(dtype)
        return outputs if self.bias is None else outputs + self.bias.to(dtype)

    def _product(self, rows: Tensor, weight: Tensor) -> Tensor:
        matmul = self.config.kernel or self.config.emulation
        padded_rows = padded(rows, matmul.multiple)
        padded_weight = padded(weight, matmul.multiple)
        outputs = matmul(padded_rows, padded_weight)
        if self.watcher is not None:
            self.watcher("input", padded_rows.detach())
            self.watcher("weight", padded_weight.detach())
            outputs.register_hook(partial(self.watcher, "gradient"))
        return outputs[: len(rows), : self.out_features]
