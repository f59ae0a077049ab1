"""Two checks on the operands of a quantized training step.

`OverflowStatistics` counts the values that a format cannot hold. `Comparison` tests a real kernel
against the emulation. Both get their operands through `watching`.
"""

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
# Both limits are multiples of the emulation's own error against the exact product. A forward pass
# that rounded in any other way would lie at 1 or more from the emulation. Gradients may round
# stochastically, so for them only the sizes of the errors can be compared.
MOST_FORWARD_DISTANCE = 0.75
MOST_BACKWARD_ERROR = 1.5

Layers = dict[str, QuantizedLinear]


def quantized_layers(draft: nn.Module) -> Layers:
    return {name: m for name, m in draft.named_modules() if isinstance(m, QuantizedLinear)}


@contextmanager
def watching(layers: Layers, watcher: Callable[[str, Role, Tensor], None]) -> Iterator[None]:
    """Show `watcher` each operand of the layers' matmuls, with the layer's name."""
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
        self.layers = layers
        self.keys = [(name, role) for name in layers for role in ROLES]
        # For each key: nonzero values, saturated ones, flushed ones. One tensor is one all-reduce.
        self.counts = torch.zeros(len(self.keys), 3, dtype=torch.long, device=device)

    def __call__(self, name: str, role: Role, operand: Tensor) -> None:
        emulation = self.layers[name].config.emulation
        quantized = emulation.quantize(padded(operand, emulation.multiple), role)
        limit = quantized.element.largest * (1 + 1e-6)  # the scaled maximum may be an ulp over
        nonzero = operand.count_nonzero()
        flushed = nonzero - quantized.elements().count_nonzero()
        saturated = (~(quantized.scaled.abs() <= limit)).count_nonzero()  # NaN counts too
        self.counts[self.keys.index((name, role))] += torch.stack([nonzero, saturated, flushed])

    def shares(self) -> dict[str, float]:
        """Over all ranks, under keys such as "fc/input/flushed"."""
        shares = {}
        totals = ranks.total(self.counts).tolist()
        for (name, role), (nonzero, saturated, flushed) in zip(self.keys, totals, strict=True):
            shares[f"{name}/{role}/saturated"] = round(saturated / max(1, nonzero), 5)
            shares[f"{name}/{role}/flushed"] = round(flushed / max(1, nonzero), 5)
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
    real_output, *real_gradients = products(config.kernel, *operands)
    emulated_output, *emulated_gradients = products(config.emulation, *operands)
    exact_output, *exact_gradients = products(linear, *(each.float() for each in operands))
    rounding_error = torch.dist(emulated_output, exact_output)
    ratios = [torch.dist(real_output, emulated_output) / rounding_error / MOST_FORWARD_DISTANCE]
    for real, emulated, exact in zip(
        real_gradients, emulated_gradients, exact_gradients, strict=True
    ):
        ratios.append(torch.dist(real, exact) / torch.dist(emulated, exact) / MOST_BACKWARD_ERROR)
    return float(torch.stack(ratios).nan_to_num(nan=torch.inf).max())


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
            # k_proj and v_proj run twice in a pass, so the two may come from different calls.
            rows = min(len(inputs), len(gradient))
            found[name] = disagreement(layer.config, inputs[:rows], weight, gradient[:rows])
        return found
