"""Muon for the matrices, AdamW for the rest, and their schedule."""

from typing import Any

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.train.sharding import split_like, whole

WARMUP_STEPS = 10
DECAY_SHARE = 0.6
MOMENTUM = 0.9
WEIGHT_DECAY = 0.05
ITERATIONS = 4


def rate_factor(step: int, steps: int | None) -> float:
    """Warm up, hold, then fall linearly. While it holds, the count of steps may still be open."""
    falling = 1.0 if steps is None else (steps - step) / (DECAY_SHARE * steps)
    return min(1.0, (step + 1) / WARMUP_STEPS, falling)


def orthogonalize(matrix: Tensor, in_bf16: bool) -> Tensor:
    """Push the singular values towards 1, by Muon's Newton-Schulz iteration (Jordan, 2024)."""
    tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / wide.norm().clamp(min=1e-12)
    if in_bf16:
        wide = wide.bfloat16()
    for _ in range(ITERATIONS):
        gram = wide @ wide.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        wide = torch.addmm(wide, polynomial, wide, beta=3.4445)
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
    weights: dict[str, Tensor], table: Tensor, lr: float, in_bf16: bool
) -> list[torch.optim.Optimizer]:
    """Layers write to a stream that starts at the embedding's scale, so their steps match it."""
    writers, matrices, others = [], [], []
    for name, weight in weights.items():
        if "o_proj" in name or "down_proj" in name:
            writers.append(weight)
        elif weight.ndim == 2 and "conv" not in name and "selector" not in name:
            matrices.append(weight)
        else:
            others.append(weight)
    scale = 3 * float(table[:: max(1, len(table) // 4096)].float().square().mean().sqrt())
    return [
        Muon([{"params": matrices}, {"params": writers, "scale": scale}], lr, in_bf16),
        torch.optim.AdamW(others, lr, betas=(0.9, 0.95), weight_decay=0.0),
    ]
