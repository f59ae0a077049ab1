"""Acceptance figures from finished answers."""

from collections.abc import Sequence
from typing import Any

from blockdraft.inference.loop import Answer

LOOP_WINDOW = 8
LOOP_DISTINCT = 0.8


def loops(tokens: Sequence[int]) -> bool:
    """Whether an answer repeats itself, which flatters any draft."""
    windows = [tuple(tokens[i : i + LOOP_WINDOW]) for i in range(len(tokens) - LOOP_WINDOW + 1)]
    return len(set(windows)) < LOOP_DISTINCT * len(windows)


def ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def acceptance(answers: Sequence[Answer], block_size: int) -> dict[str, Any]:
    produced = [count for answer in answers for count in answer.produced]
    return {
        "prompts": len(answers),
        "tokens": sum(len(answer.tokens) for answer in answers),
        "target_passes": len(produced),
        "acceptance_length": ratio(sum(produced), len(produced)),
        # The share of passes that kept guess k and all before it.
        "acceptance_by_position": [
            ratio(sum(count > k for count in produced), len(produced)) for k in range(1, block_size)
        ],
    }
