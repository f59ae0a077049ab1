"""Acceptance figures from finished answers."""

from collections.abc import Sequence
from typing import Any

from blockdraft.eval.intervals import interval
from blockdraft.inference.loop import Answer

LOOP_WINDOW = 8
LOOP_DISTINCT = 0.8
SHORTEST_CONTEXT = 64


def loops(tokens: Sequence[int]) -> bool:
    """Whether an answer repeats itself, which flatters any draft."""
    windows = [tuple(tokens[i : i + LOOP_WINDOW]) for i in range(len(tokens) - LOOP_WINDOW + 1)]
    return len(set(windows)) < LOOP_DISTINCT * len(windows)


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def by_context(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """Passes by the tokens before them, in ranges that each end at a power of two."""
    ranges: dict[int, list[int]] = {}
    for answer in answers:
        context = len(answer.request.prompt) + 1
        for count in answer.produced:
            ranges.setdefault(max(SHORTEST_CONTEXT, 1 << (context - 1).bit_length()), []).append(
                count
            )
            context += count
    return [
        {"up_to": end, "target_passes": len(counts), "acceptance_length": sum(counts) / len(counts)}
        for end, counts in sorted(ranges.items())
    ]


def acceptance(answers: Sequence[Answer], block_size: int) -> dict[str, Any]:
    produced = [count for answer in answers for count in answer.produced]
    verified = [answer.produced for answer in answers if answer.produced]
    bounds = interval([list(map(sum, verified))], [list(map(len, verified))])
    most = float(max([block_size, *produced]))  # copying can outrun a block
    return {
        "prompts": len(answers),
        "tokens": sum(len(answer.tokens) for answer in answers),
        "target_passes": len(produced),
        "acceptance_length": ratio(sum(produced), len(produced)),
        "acceptance_length_interval": bounds and [max(1.0, bounds[0]), min(most, bounds[1])],
        "acceptance_by_context": by_context(answers),
        # The share of passes that kept guess k and all before it.
        "acceptance_by_position": [
            ratio(sum(count > k for count in produced), len(produced)) for k in range(1, block_size)
        ],
    }
