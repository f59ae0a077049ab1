"""Divergence: warnings while a run is still finite, and a diagnosis once it is not."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.data.batches import Batch
from blockdraft.ranks import full_tensor

SMOOTHING = 0.1
RISE_FACTOR = 1.25  # over the lowest smoothed loss so far
RISE_MARGIN = 0.5
MOST_SATURATED = 0.1
MOST_FLUSHED = 0.9  # a sound NVFP4 run flushes most of the MLP's activations and gradients


@dataclass
class Alarms:
    smoothed: float | None = None
    lowest: float = float("inf")
    given: set[str] = field(default_factory=set)

    def warnings(self, loss: float | None, health: dict[str, float]) -> list[str]:
        """For one step. Each is given once."""
        found = {}
        if loss is not None:
            earlier = loss if self.smoothed is None else self.smoothed
            self.smoothed = earlier + SMOOTHING * (loss - earlier)
            self.lowest = min(self.lowest, self.smoothed)
            if self.smoothed > RISE_FACTOR * self.lowest + RISE_MARGIN:
                found["loss"] = (
                    f"the loss has risen from {self.lowest:.2f} to {self.smoothed:.2f}, so the run "
                    "may diverge. Try a lower --learning-rate or a higher --precision."
                )
        for key, share in health.items():
            layer, role, fate = key.split("/")
            if share > (MOST_FLUSHED if fate == "flushed" else MOST_SATURATED):
                found[layer] = (
                    f"{share:.0%} of the {role} values of {layer} are {fate}, so the run may "
                    f"diverge. Add --unquantized-layers {layer}."
                )
        fresh = [message for subject, message in found.items() if subject not in self.given]
        self.given |= found.keys()
        return fresh


def diagnose(batches: Iterable[Batch], weights: dict[str, Tensor], device: torch.device) -> str:
    """Why a step on these batches was not finite. All ranks call it together."""
    is_sound = True
    for batch in batches:
        is_sound &= bool(batch.features.isfinite().all() & batch.top_logits.isfinite().all())
    if ranks.anyone(not is_sound, device):
        return "The target's own features or logits are not finite. Try --precision fp32."
    sizes = {name: float(full_tensor(each.detach()).abs().max()) for name, each in weights.items()}
    largest = max(sizes, key=lambda name: math.inf if math.isnan(sizes[name]) else sizes[name])
    return (
        f"The target's outputs are finite, and the draft's weights reach {sizes[largest]:.3g} "
        f"in {largest}. Train into another --out with a lower --learning-rate."
    )
