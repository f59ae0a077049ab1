"""Acceptance figures from finished answers, with confidence intervals over prompts."""

from collections import defaultdict

import numpy as np
from scipy.special import stdtrit

from blockdraft.eval.results import Acceptance, ContextRange, Interval
from blockdraft.inference.sequence import Sequence

SHORTEST_CONTEXT = 64
CONFIDENCE = 0.95


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def acceptance(answers: list[Sequence], guesses: int) -> Acceptance:
    produced = [count for answer in answers for count in answer.produced]
    verified = [answer.produced for answer in answers if answer.produced]
    bounds = interval([[sum(each) for each in verified]], [[len(each) for each in verified]])
    if bounds:
        most = max(1 + guesses, *produced)  # n-gram lookup can outrun a block
        bounds = [max(1.0, bounds[0]), min(float(most), bounds[1])]
    # Guess k and all before it were accepted in the passes that produced more than k tokens.
    reached = [sum(count > k for count in produced) for k in range(1, guesses + 1)]
    return {
        "prompts": len(answers),
        "tokens": sum(len(answer.tokens) for answer in answers),
        "target_passes": len(produced),
        "acceptance_length": ratio(sum(produced), len(produced)),
        "acceptance_length_interval": bounds,
        "acceptance_by_context": by_context(answers),
        "acceptance_by_position": [ratio(count, len(produced)) for count in reached],
    }


def by_context(answers: list[Sequence]) -> list[ContextRange]:
    """Passes by the tokens before them, in ranges that each end at a power of two."""
    ranges = defaultdict(list)
    for answer in answers:
        context = len(answer.request.prompt) + 1
        for count in answer.produced:
            power_of_two = 1 << (context - 1).bit_length()
            ranges[max(SHORTEST_CONTEXT, power_of_two)].append(count)
            context += count
    return [
        {"up_to": end, "target_passes": len(counts), "acceptance_length": sum(counts) / len(counts)}
        for end, counts in sorted(ranges.items())
    ]


def interval(above: list[list[float]], below: list[list[float]]) -> Interval:
    """Of a product of sums over a product of sums. Each row has one value for each prompt.

    Passes within an answer are not independent, so the jackknife leaves out whole prompts. It gives
    the error of the logarithm, and Student's t allows for few prompts.
    """
    rows = np.array([*above, *below], dtype=float)
    count = rows.shape[1]
    signs = np.array([1] * len(above) + [-1] * len(below))
    without_each = rows.sum(axis=1, keepdims=True) - rows
    if count < 2 or not (without_each > 0).all():
        return None
    centre = signs @ np.log(rows.sum(axis=1))
    error = np.sqrt((count - 1) * (signs @ np.log(without_each)).var())
    margin = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * error
    return np.exp([centre - margin, centre + margin]).tolist()
