"""A linear layer's three matmuls with the roundings of the real kernels, on any device."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from blockdraft.quant import arithmetic
from blockdraft.quant.arithmetic import E4M3, E5M2, MXFP8_BLOCK, Quantized

NumberFormat = Literal["fp8", "mxfp8", "nvfp4"]
Role = Literal["input", "weight", "gradient"]


@dataclass(frozen=True)
class Emulation:
    """NVFP4's stabilizers can be turned off here, to measure what each contributes."""

    format: NumberFormat
    square_weights: bool = True
    hadamard: bool = True
    stochastic: bool = True

    multiple = MXFP8_BLOCK  # of every size, which suits the other formats too

    def __call__(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """[rows, columns], [outputs, columns] -> [rows, outputs]"""
        return Products.apply(inputs, weight, self)

    def quantize(self, matrix: Tensor, role: Role) -> Quantized:
        if self.format == "fp8":
            return arithmetic.fp8(matrix, E5M2 if role == "gradient" else E4M3)
        if self.format == "mxfp8":
            return arithmetic.mxfp8(matrix)
        return arithmetic.nvfp4(matrix, square=role == "weight" and self.square_weights)

    def product(self, left: Tensor, right: Tensor, roles: tuple[Role, Role]) -> Tensor:
        """left @ right.T, each quantized along the axis that they share."""
        left_role, right_role = roles
        first = self.quantize(left, left_role)
        second = self.quantize(right, right_role)
        stochastic = self.format == "nvfp4" and self.stochastic and left_role == "gradient"
        result = first.operand(stochastic).to(left.dtype) @ second.operand().to(left.dtype).T
        return (result.float() * first.tensor_scale * second.tensor_scale).to(left.dtype)


class Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, emulation: Emulation) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.emulation = emulation
        return emulation.product(inputs, weight, ("input", "weight"))

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, Tensor, None]:
        inputs, weight = ctx.saved_tensors
        (gradient,) = outer
        emulation = ctx.emulation
        input_gradient = None
        if ctx.needs_input_grad[0]:
            input_gradient = emulation.product(gradient, weight.T, ("gradient", "weight"))
        left, right = gradient.T, inputs.T
        if emulation.format == "nvfp4" and emulation.hadamard:
            left = arithmetic.hadamard(left)
            right = arithmetic.hadamard(right)
        weight_gradient = emulation.product(left, right, ("gradient", "input"))
        return input_gradient, weight_gradient, None
