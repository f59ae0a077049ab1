"""Warnings for a run that is still finite but heading for divergence. Each is given once."""

from dataclasses import dataclass, field
from typing import Any

SMOOTHING = 0.1
RISE_FACTOR, RISE_MARGIN = 1.25, 0.5  # over the lowest smoothed loss so far
MOST_SATURATED = 0.1
MOST_FLUSHED = 0.9  # a sound NVFP4 run flushes most of the MLP's activations and gradients


@dataclass
class Alarms:
    smoothed: float | None = None
    lowest: float = float("inf")
    given: set[str] = field(default_factory=set)

    def warnings(self, figures: dict[str, Any]) -> list[str]:
        found = {}
        if (loss := figures["loss"]) is not None:
            earlier = loss if self.smoothed is None else self.smoothed
            self.smoothed = earlier + SMOOTHING * (loss - earlier)
            self.lowest = min(self.lowest, self.smoothed)
            if self.smoothed > RISE_FACTOR * self.lowest + RISE_MARGIN:
                found["loss"] = (
                    f"the loss has risen from {self.lowest:.2f} to {self.smoothed:.2f}, so the run "
                    "may diverge. Try a lower --learning-rate or a higher --precision."
                )
        for key, share in figures.get("health", {}).items():
            layer, role, fate = key.split("/")
            if share > (MOST_FLUSHED if fate == "flushed" else MOST_SATURATED):
                found[layer] = (
                    f"{share:.0%} of the {role} values of {layer} are {fate}, so the run may "
                    f"diverge. Add --unquantized-layers {layer}."
                )
        fresh = [message for subject, message in found.items() if subject not in self.given]
        self.given |= found.keys()
        return fresh
