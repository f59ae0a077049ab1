"""The quantizers, in plain torch.

Their operations come in the same order as torchao's, so that the results agree bit for bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FP32_EXPONENT_BITS = 0x7F800000
MXFP8_BLOCK = 32
NVFP4_BLOCK = 16
# One random sign vector serves every layer and step. Transformer Engine's kernels fix this one.
HADAMARD_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)


class Element(NamedTuple):
    """A floating-point type for the elements of a quantized matrix."""

    mantissa_bits: int
    smallest_normal: float
    largest: float


E2M1 = Element(1, 1.0, 6.0)
E4M3 = Element(3, 2.0**-6, 448.0)
E5M2 = Element(2, 2.0**-14, 57344.0)


def round_to(values: Tensor, element: Element, stochastic: bool = False) -> Tensor:
    """Saturate fp32 values, and round them to the nearest element, with ties to even.

    With `stochastic`, a value rounds up with the probability that leaves its mean unchanged.
    """
    values = values.clamp(-element.largest, element.largest)
    power = (values.view(torch.int32) & FP32_EXPONENT_BITS).view(torch.float32)
    spacing = power.clamp_(min=element.smallest_normal).mul_(2.0**-element.mantissa_bits)
    steps = values.div_(spacing)
    if not stochastic:
        return steps.round_().mul_(spacing)
    below = steps.floor()
    fraction = steps.sub_(below)
    round_up = torch.rand_like(steps).lt_(fraction)  # 1.0 or 0.0, in place to save a buffer
    return below.add_(round_up).mul_(spacing)


class Quantized(NamedTuple):
    """A matrix with its scales chosen. It stands for elements * block scales * tensor scale."""

    scaled: Tensor  # [rows, blocks, size], in fp32 and not yet rounded
    element: Element
    block_scales: Tensor | None  # [rows, blocks, 1]
    tensor_scale: Tensor

    def elements(self, stochastic: bool = False) -> Tensor:
        return round_to(self.scaled, self.element, stochastic)

    def operand(self, stochastic: bool = False) -> Tensor:
        """Elements times block scales, a product that bf16 holds exactly. [rows, columns]"""
        elements = self.elements(stochastic)
        if self.block_scales is not None:
            elements = elements * self.block_scales
        return elements.flatten(1)

    def values(self, stochastic: bool = False) -> Tensor:
        return self.operand(stochastic) * self.tensor_scale


def in_blocks(matrix: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """[rows, columns] -> [rows, blocks, size], and each block's largest magnitude"""
    blocks = matrix.contiguous().float().unflatten(1, (-1, size))
    return blocks, blocks.abs().amax(dim=-1, keepdim=True)


def power_above(values: Tensor) -> Tensor:
    """The next power of two, within the range of an E8M0 scale."""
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
    exact_scales = largest / E2M1.largest / scale
    block_scales = round_to(exact_scales.clamp(min=E4M3.smallest_normal), E4M3)
    return Quantized(blocks * (1 / scale / block_scales), E2M1, block_scales, scale)


def hadamard(matrix: Tensor) -> Tensor:
    """Spread outliers over their block by a rotation, which cancels between two operands."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    four = torch.kron(pair, pair) / 2
    rotation = torch.tensor(HADAMARD_SIGNS)[:, None] * torch.kron(four, four)
    return (matrix.reshape(-1, NVFP4_BLOCK) @ rotation.to(matrix)).view(matrix.shape)
