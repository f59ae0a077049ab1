"""The quantizers, in plain torch. They take torchao's steps in its order, to give its bits."""

from typing import NamedTuple

import torch
from torch import Tensor

FP32_EXPONENT_BITS = 0x7F800000
MXFP8_BLOCK = 32
NVFP4_BLOCK = 16
# One random draw serves every layer and step. This one is fixed in Transformer Engine's kernels.
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


class Element(NamedTuple):
    mantissa_bits: int
    smallest_normal: float
    largest: float


E2M1 = Element(1, 1.0, 6.0)
E4M3 = Element(3, 2.0**-6, 448.0)
E5M2 = Element(2, 2.0**-14, 57344.0)


def round_to(values: Tensor, element: Element, stochastic: bool = False) -> Tensor:
    """Saturate fp32 values, and round: to the nearest with ties to even, or up with a chance."""
    values = values.clamp(-element.largest, element.largest)
    power = (values.view(torch.int32) & FP32_EXPONENT_BITS).view(torch.float32)
    spacing = power.clamp_(min=element.smallest_normal).mul_(2.0**-element.mantissa_bits)
    steps = values.div_(spacing)
    if not stochastic:
        return steps.round_().mul_(spacing)
    below = steps.floor()
    return below.add_(torch.rand_like(steps).lt_(steps.sub_(below))).mul_(spacing)


class Quantized(NamedTuple):
    """A matrix with its scales chosen. It stands for elements * block scales * tensor scale."""

    scaled: Tensor  # [rows, blocks, size], in fp32 and not yet rounded
    element: Element
    block_scales: Tensor | None  # [rows, blocks, 1]
    tensor_scale: Tensor

    def elements(self, stochastic: bool = False) -> Tensor:
        return round_to(self.scaled, self.element, stochastic)

    def operand(self, stochastic: bool = False) -> Tensor:
        """All but the tensor scale, which bf16 holds exactly. [rows, columns]"""
        elements = self.elements(stochastic)
        return (elements if self.block_scales is None else elements * self.block_scales).flatten(1)

    def values(self, stochastic: bool = False) -> Tensor:
        return self.operand(stochastic) * self.tensor_scale


def in_blocks(matrix: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """[rows, columns] -> [rows, blocks, size], and each block's largest magnitude"""
    blocks = matrix.contiguous().float().unflatten(1, (-1, size))
    return blocks, blocks.abs().amax(dim=-1, keepdim=True)


def power_above(values: Tensor) -> Tensor:
    return values.log2().ceil().clamp(-127, 127).exp2()


def fp8(matrix: Tensor, element: Element = E4M3) -> Quantized:
    """One scale for the whole tensor."""
    inverse = (element.largest / matrix.abs().amax().double().clamp(min=1e-12)).float()
    return Quantized(matrix.float()[:, None] * inverse, element, None, inverse.reciprocal())


def mxfp8(matrix: Tensor, size: int = MXFP8_BLOCK) -> Quantized:
    """A power of two for each block, rounded up so that nothing saturates."""
    blocks, largest = in_blocks(matrix, size)
    scales = power_above(largest / E4M3.largest)
    inverses = torch.where(scales > 2.0**-127, 1 / scales, 1)
    return Quantized(blocks * inverses, E4M3, scales, scales.new_ones(()))


def nvfp4_scale(largest: Tensor) -> Tensor:
    """The tensor scale for this largest magnitude. A tensor of zeros needs one too."""
    return (largest.float() / (E4M3.largest * E2M1.largest)).clamp(min=2.0**-100)


def nvfp4(matrix: Tensor, square: bool = False, scale: Tensor | None = None) -> Quantized:
    """With `square`, 16 rows share their scales, so that the transpose quantizes alike."""
    blocks, largest = in_blocks(matrix, NVFP4_BLOCK)
    if square:
        largest = largest.unflatten(0, (-1, NVFP4_BLOCK)).amax(dim=1)
        largest = largest.repeat_interleave(NVFP4_BLOCK, dim=0)
    if scale is None:
        scale = nvfp4_scale(largest.amax())
    scales = round_to((largest / E2M1.largest / scale).clamp(min=E4M3.smallest_normal), E4M3)
    return Quantized(blocks * (1 / scale / scales), E2M1, scales, scale)


def hadamard(matrix: Tensor) -> Tensor:
    """Spread outliers over their block by a rotation, which cancels between two operands."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    four = torch.kron(pair, pair) / 2
    rotation = torch.tensor(HADAMARD_SIGNS)[:, None] * torch.kron(four, four)
    return (matrix.reshape(-1, NVFP4_BLOCK) @ rotation.to(matrix)).view(matrix.shape)
