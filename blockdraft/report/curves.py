"""A run's metrics.jsonl, thinned to the curves of its page."""

import json
import math
from contextlib import suppress
from pathlib import Path
from statistics import fmean

MOST_POINTS = 100
LARGEST = 1e12  # no step or figure comes near it, and an axis beyond it cannot be drawn


def thinned(points: list[tuple[int, float]]) -> list[list[float]]:
    """The mean of each group of consecutive points, at the group's last step."""
    size = max(1, math.ceil(len(points) / MOST_POINTS))
    means: list[list[float]] = []
    for start in range(0, len(points), size):
        steps, values = zip(*points[start : start + size], strict=True)
        means.append([steps[-1], round(fmean(values), 4)])
    return means


def is_figure(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST  # false for NaN too


def training_curves(run: Path) -> dict[str, list[list[float]]]:
    """Each as pairs of a step and a value. A damaged or unfinished line is passed over."""
    path = run / "metrics.jsonl"
    if not path.is_file():
        return {}
    curves: dict[str, list[tuple[int, float]]] = {"loss": [], "training": [], "validation": []}
    for line in path.read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError, OverflowError, RecursionError):
            row = json.loads(line)
            values = {"loss": row["loss"], "validation": row.get("validation_acceptance_length")}
            if row["loss"] is not None:  # a skipped step has no figures of its own
                values["training"] = 1 + sum(row["acceptance_by_position"])
            for name, value in values.items():
                if is_figure(value) and is_figure(row["step"]):
                    curves[name].append((row["step"], value))
    return {name: thinned(points) for name, points in curves.items() if points}
