"""A run's metrics.jsonl, thinned to the curves of its page."""

import json
import math
from contextlib import suppress
from pathlib import Path
from statistics import fmean

MOST_POINTS = 100


def thinned(points: list[tuple[int, float]]) -> list[list[float]]:
    """Means over equal runs of steps."""
    size = math.ceil(len(points) / MOST_POINTS) or 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [[run[-1][0], round(fmean(value for _, value in run), 4)] for run in runs]


def training_curves(run: Path) -> dict[str, list[list[float]]]:
    """Each as pairs of a step and a value. A line that is still being written is passed over."""
    path = run / "metrics.jsonl"
    curves: dict[str, list[tuple[int, float]]] = {"loss": [], "training": [], "validation": []}
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError, KeyError, TypeError):
            row = json.loads(line)
            values = {
                "loss": row["loss"],
                "training": row["loss"] and 1 + sum(row["acceptance_by_position"]),
                "validation": row.get("validation_acceptance_length"),
            }
            for name, value in values.items():
                if value is not None and math.isfinite(value):
                    curves[name].append((row["step"], value))
    return {name: thinned(points) for name, points in curves.items() if points}
