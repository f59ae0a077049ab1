"""Muon for the matrices, AdamW for the rest, and their schedule."""

from typing import Any

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.train.sharding import split_like, whole

WARMUP_STEPS = 10
DECAY_SHARE = 0.6
MOMENTUM = 0.75
WEIGHT_DECAY = 0.05
ITERATIONS = 4
POLES = (0.03, 3.0)  # in units of the Gram matrix's mean eigenvalue
MEAN_SINGULAR_VALUE = 0.8  # as a root mean square
MOST_GAIN = 5.0  # so that an update of low rank stays small
# Multiples of the rate. Weights near 1 must move further than a matrix's entries.
ADAM_RATES = {"base_kernel": 15.0, "norm": 7.0, "selector": 4.5}
WRITER_RATE = 11.0
USUAL_RMS = 0.05  # of a matrix that we train


def rate_factor(step: int, steps: int | None) -> float:
    """Warm up, hold, then fall linearly. While it holds, the count of steps may still be open."""
    falling = 1.0 if steps is None else (steps - step) / (DECAY_SHARE * steps)
    return min(1.0, (step + 1) / WARMUP_STEPS, falling)


def newton_schulz(wide: Tensor) -> Tensor:
    """Muon's own iteration (Jordan, 2024): nothing but matmuls, which suits a GPU."""
    for _ in range(ITERATIONS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        wide = torch.addmm(wide, polynomial, wide, beta=3.4445)
    return wide


def rational(wide: Tensor) -> Tensor:
    """Two damped inverses stand in for the Gram matrix's inverse root, at a third of the work."""
    gram, identity = wide @ wide.T, torch.eye(len(wide), device=wide.device)
    low, high = (
        pole**0.5 * torch.cholesky_inverse(torch.linalg.cholesky(gram + pole * identity))
        for pole in (each / len(wide) for each in POLES)
    )
    result = (low + high) @ wide
    return result * (MEAN_SINGULAR_VALUE * len(wide) ** 0.5 / result.norm()).clamp(max=MOST_GAIN)


def orthogonalize(matrix: Tensor, in_bf16: bool) -> Tensor:
    """Push the singular values towards 1."""
    tall = matrix.shape[0] >= matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / wide.norm().clamp(min=1e-12)
    wide = rational(wide) if wide.is_cpu else newton_schulz(wide.bfloat16() if in_bf16 else wide)
    return wide.T if tall else wide


class Muon(torch.optim.Optimizer):
    """On whole or row-sharded matrices, of which each rank orthogonalizes its share.

    torch's own Muon always iterates in bf16, which most CPUs emulate very slowly.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, in_bf16: bool = False) -> None:
        super().__init__(groups, {"lr": lr, "scale": 1.0})
        self.in_bf16 = in_bf16
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        work = [(weight, group) for group in self.param_groups for weight in group["params"]]
        work.sort(key=lambda item: item[0].numel())  # so that a round's ranks end together
        for start in range(0, len(work), ranks.count()):
            matrices = work[start : start + ranks.count()]
            updates = [whole(self._nesterov(weight)) for weight, _ in matrices]
            for own in ranks.share(updates):
                own.copy_(orthogonalize(own, self.in_bf16))
            for owner, (weight, group) in enumerate(matrices):
                update = split_like(ranks.broadcast(updates[owner], owner), weight)
                size = 0.2 * max(weight.shape) ** 0.5 * group["scale"]  # AdamW's usual RMS
                weight.mul_(1 - group["lr"] * WEIGHT_DECAY).sub_(update, alpha=group["lr"] * size)

    def _nesterov(self, weight: Any) -> Tensor:
        momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        return weight.grad.lerp(momentum, MOMENTUM)


def make_optimizers(
    weights: dict[str, Tensor], table: Tensor, sizes: Tensor | None, lr: float, in_bf16: bool
) -> list[torch.optim.Optimizer]:
    """Layers write to a stream that starts at the embedding's scale, so their steps match it.

    `sizes` is each weight's RMS in a draft that is adapted, where a large matrix takes large steps.
    """
    stream = float(table[:: max(1, len(table) // 4096)].float().square().mean().sqrt())
    least = [0.0] * len(weights) if sizes is None else (sizes / USUAL_RMS).tolist()
    matrices, others = [], []
    for (name, weight), floor in zip(weights.items(), least, strict=True):
        if weight.ndim == 2 and "conv" not in name and "selector" not in name:
            scale = WRITER_RATE * stream if "o_proj" in name or "down_proj" in name else 1.0
            matrices.append({"params": [weight], "scale": max(scale, floor)})
        else:
            factor = next((value for part, value in ADAM_RATES.items() if part in name), 1.0)
            others.append({"params": [weight], "factor": factor})
    return [
        Muon(matrices, lr, in_bf16),
        torch.optim.AdamW(others, lr, betas=(0.9, 0.95), weight_decay=0.0),
    ]
