"""Muon for the matrices, AdamW for the rest, and their schedule."""

from typing import Any

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.draft.roles import LAYER_PROJECTIONS, Role
from blockdraft.ranks import full_tensor, split_like
from blockdraft.train.student import Student

WARMUP_STEPS = 10
DECAY_SHARE = 0.6
MOMENTUM = 0.75
ITERATIONS = 4
LOW_POLE = 0.03  # in units of the Gram matrix's mean eigenvalue
HIGH_POLE = 3.0
MEAN_SINGULAR_VALUE = 0.8  # as a root mean square
MOST_GAIN = 5.0  # so that an update of low rank stays small
MUON_ROLES = (Role.FEATURE_PROJECTION, *LAYER_PROJECTIONS)
# Multiples of the learning rate. Weights near 1 must move further than a matrix's entries.
ADAM_FACTORS = {
    Role.KERNEL: 15.0,
    Role.NORM: 7.0,
    Role.HEAD_PROJECTION: 4.5,
    Role.QUERY_CODEBOOK: 4.5,
    Role.KEY_CODEBOOK: 4.5,
}
OUTPUT_FACTOR = 11.0  # times the RMS of the embedding
USUAL_RMS = 0.05  # of a matrix that we train


def learning_rate_factor(step: int, steps: int | None) -> float:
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
    gram = wide @ wide.T
    identity = torch.eye(len(wide), device=wide.device)

    def damped_inverse(pole: float) -> Tensor:
        damping = pole / len(wide)
        factor = torch.linalg.cholesky(gram + damping * identity)
        return damping**0.5 * torch.cholesky_inverse(factor)

    result = (damped_inverse(LOW_POLE) + damped_inverse(HIGH_POLE)) @ wide
    gain = MEAN_SINGULAR_VALUE * len(wide) ** 0.5 / result.norm()
    return result * gain.clamp(max=MOST_GAIN)


def orthogonalize(matrix: Tensor, in_bf16: bool) -> Tensor:
    """Push the singular values towards 1."""
    tall = matrix.shape[0] >= matrix.shape[1]
    wide = matrix.T if tall else matrix
    wide = wide / wide.norm().clamp(min=1e-12)
    wide = rational(wide) if wide.is_cpu else newton_schulz(wide.bfloat16() if in_bf16 else wide)
    return wide.T if tall else wide


class Muon(torch.optim.Optimizer):
    """On unsharded or row-sharded matrices, of which each rank orthogonalizes its share.

    torch's own Muon always iterates in bf16, which most CPUs emulate very slowly.
    """

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, weight_decay: float, in_bf16: bool = False
    ) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "scale": 1.0})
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
            updates = [full_tensor(self._nesterov(weight)) for weight, _ in matrices]
            for own in ranks.share(updates):
                own.copy_(orthogonalize(own, self.in_bf16))
            for owner, (weight, group) in enumerate(matrices):
                update = split_like(ranks.broadcast(updates[owner], owner), weight)
                size = 0.2 * max(weight.shape) ** 0.5 * group["scale"]  # AdamW's usual RMS
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * size)

    def _nesterov(self, weight: Any) -> Tensor:
        momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        return weight.grad.lerp(momentum, MOMENTUM)


def make_optimizers(
    student: Student, weights: dict[str, Tensor], lr: float, weight_decay: float
) -> list[torch.optim.Optimizer]:
    """For the student's parameters, or the back end's copies of them under the same names."""
    roles = student.parameter_roles()
    table = student.target.embedding
    embedding_rms = float(table[:: max(1, len(table) // 4096)].float().square().mean().sqrt())
    matrices = []
    others = []
    for name, weight in weights.items():
        role = roles[name]
        if weight.ndim != 2 or role not in MUON_ROLES:
            others.append({"params": [weight], "factor": ADAM_FACTORS.get(role, 1.0)})
            continue
        # The residual stream starts at the embedding's scale, so steps that add to it match that.
        scale = OUTPUT_FACTOR * embedding_rms if role is Role.OUTPUT_PROJECTION else 1.0
        if student.initial_rms:  # in an adapted draft, a large matrix takes large steps
            scale = max(scale, float(student.initial_rms[name] / USUAL_RMS))
        matrices.append({"params": [weight], "scale": scale})
    return [
        Muon(matrices, lr, weight_decay, student.in_bf16),
        torch.optim.AdamW(others, lr, betas=(0.9, 0.95), weight_decay=0.0),
    ]
