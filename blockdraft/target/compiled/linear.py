"""A frozen linear layer, with its weights in the order in which the kernel reads them."""

from ctypes import CDLL

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from blockdraft.target.compiled.library import Matrix, address


class CompiledLinear(nn.Module):
    def __init__(self, library: CDLL, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is in fp16 or fp32. Either is multiplied in fp32."""
        super().__init__()
        self.library = library
        outputs, inputs = weight.shape
        width = library.panel_width()
        if outputs % width:
            weight = pad(weight, (0, 0, 0, -outputs % width))
        panels = weight.unflatten(0, (-1, width)).mT  # [panels, inputs, width]
        blocks = panels.split(library.block_depth(), dim=1)
        self.packed = weight.new_empty(weight.numel())
        places = self.packed.split([block.numel() for block in blocks])
        for place, block in zip(places, blocks, strict=True):
            place.view_as(block).copy_(block)
        self.bias = None if bias is None else bias.float().contiguous()
        is_half = weight.dtype == torch.float16
        self.matrix = Matrix(address(self.packed), address(self.bias), inputs, outputs, is_half)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.matrix.inputs or inputs.dtype != torch.float32:
            raise RuntimeError(f"Expected {self.matrix.inputs} fp32 channels, not {inputs.shape}")
        inputs = inputs.contiguous()
        outputs = inputs.new_empty(*inputs.shape[:-1], self.matrix.outputs)
        rows = inputs.numel() // self.matrix.inputs
        threads = torch.get_num_threads()
        self.library.linear(self.matrix, address(inputs), rows, address(outputs), threads)
        return outputs
