"""Confidence intervals over prompts. Passes within one answer are not independent."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

CONFIDENCE = 0.95


def interval(
    above: Sequence[Sequence[float]], below: Sequence[Sequence[float]]
) -> list[float] | None:
    """Of a product of sums over a product of sums. Each row has one value for each prompt.

    The jackknife gives the error of its logarithm, and Student's t allows for few prompts.
    """
    rows = np.array([*above, *below], dtype=float)
    count, signs = rows.shape[1], np.array([1] * len(above) + [-1] * len(below))
    without = rows.sum(axis=1, keepdims=True) - rows
    if count < 2 or not (without > 0).all():
        return None
    centre, logs = signs @ np.log(rows.sum(axis=1)), signs @ np.log(without)
    margin = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.sqrt((count - 1) * logs.var())
    return np.exp([centre - margin, centre + margin]).tolist()
