"""What quantization does to the operands of a step: values lost, and kernels that misbehave."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from blockdraft import ranks
from blockdraft.quant.emulation import Role
from blockdraft.quant.linear import QuantConfig, QuantizedLinear, padded

ROLES: tuple[Role, ...] = get_args(Role)
COMPARED_ROWS = 512
# Against the emulation's own distance from the exact product. A forward that rounded in any other
# way would be at 1 or more. Gradients may round at random, so only their errors can be compared.
MOST_FORWARD_DISTANCE = 0.75
MOST_BACKWARD_ERROR = 1.5

Layers = dict[str, QuantizedLinear]


def quantized_layers(draft: nn.Module) -> Layers:
    return {name: m for name, m in draft.named_modules() if isinstance(m, QuantizedLinear)}


@contextmanager
def watching(layers: Layers, watcher: Callable[[str, Role, Tensor], None]) -> Iterator[None]:
    for name, layer in layers.items():
        layer.watcher = partial(watcher, name)
    try:
        yield
    finally:
        for layer in layers.values():
            layer.watcher = None


class OverflowStatistics:
    """Counts the values that saturate or flush to zero, among those that were not zero."""

    def __init__(self, layers: Layers, device: torch.device) -> None:
        self.layers, self.keys = layers, [(name, role) for name in layers for role in ROLES]
        self.counts = torch.zeros(len(self.keys), 3, dtype=torch.long, device=device)

    def __call__(self, name: str, role: Role, operand: Tensor) -> None:
        emulation = self.layers[name].config.emulation
        quantized = emulation.quantize(padded(operand, emulation.multiple), role)
        limit = quantized.element.largest * (1 + 1e-6)  # the scaled maximum may be an ulp over
        present = operand.count_nonzero()
        flushed = present - quantized.elements().count_nonzero()
        saturated = (~(quantized.scaled.abs() <= limit)).sum()
        self.counts[self.keys.index((name, role))] += torch.stack([present, saturated, flushed])

    def shares(self) -> dict[str, float]:
        """Over all ranks, under keys such as "fc/input/flushed"."""
        shares = {}
        for (name, role), counts in zip(self.keys, ranks.total(self.counts).tolist(), strict=True):
            for fate, count in zip(("saturated", "flushed"), counts[1:], strict=True):
                shares[f"{name}/{role}/{fate}"] = round(count / max(1, counts[0]), 5)
        return shares


def products(
    matmul: Callable[[Tensor, Tensor], Tensor], inputs: Tensor, weight: Tensor, gradient: Tensor
) -> list[Tensor]:
    """The output, and the gradients of the inputs and of the weight."""
    operands = [each.detach().requires_grad_() for each in (inputs, weight)]
    outputs = matmul(*operands)
    gradients = torch.autograd.grad(outputs, operands, gradient.to(outputs.dtype))
    return [each.float() for each in (outputs.detach(), *gradients)]


def disagreement(config: QuantConfig, *operands: Tensor) -> float:
    """How far a kernel is from the emulation, where 1 is the most that is allowed."""
    assert config.kernel is not None
    # At the first step some weights are zero, and with them the gradients before them.
    operands = tuple((x if x.any() else torch.randn_like(x)).bfloat16() for x in operands)
    real, emulated = (products(f, *operands) for f in (config.kernel, config.emulation))
    exact = products(linear, *(each.float() for each in operands))
    errors = [torch.dist(ours, true) for ours, true in zip(emulated, exact, strict=True)]
    found = [torch.dist(real[0], emulated[0]) / errors[0] / MOST_FORWARD_DISTANCE]
    found += [torch.dist(real[n], exact[n]) / errors[n] / MOST_BACKWARD_ERROR for n in (1, 2)]
    return float(torch.stack(found).nan_to_num(nan=torch.inf).max())


class Comparison:
    """Keeps the operands of one layer of each kind that runs on a real kernel."""

    def __init__(self, layers: Layers) -> None:
        kinds = {
            (layer.config, layer.in_features, layer.out_features): name
            for name, layer in layers.items()
            if layer.config.kernel is not None
        }
        self.layers = {name: layers[name] for name in kinds.values()}
        self.operands: dict[tuple[str, Role], Tensor] = {}

    def __call__(self, name: str, role: Role, operand: Tensor) -> None:
        kept = operand if role == "weight" else operand[:COMPARED_ROWS]
        self.operands[name, role] = kept.clone()

    def disagreements(self) -> dict[str, float]:
        found = {}
        for name, layer in self.layers.items():
            inputs, weight, gradient = (self.operands[name, role] for role in ROLES)
            rows = min(len(inputs), len(gradient))  # keys and values are projected twice a pass
            found[name] = disagreement(layer.config, inputs[:rows], weight, gradient[:rows])
        return found
