"""Which waiting requests are prefilled together, and which parts of their prompts need no pass.

Prompts often start alike, with a system prompt or a template. What a running sequence has already
computed is copied from its row of the KV cache.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from blockdraft.inference.sequence import Sequence
from blockdraft.target.adapter import PREFILL_CHUNK, Target

MOST_PADDING = {"cpu": 0.02, "cuda": 0.5}  # as a share of the tokens that need the pass
WORTH_WAITING = 16  # tokens that a prompt could copy from another, if that went first


class Prefill(NamedTuple):
    sequence: Sequence
    cached: int = 0  # tokens at the start of its prompt that are copied
    source: Sequence | None = None  # from this running sequence

    @property
    def uncached(self) -> int:
        return len(self.sequence.request.prompt) - self.cached


def shared_length(first: Sequence, second: Sequence) -> int:
    """Of their prompts' common prefix."""
    length = min(len(first.request.prompt), len(second.request.prompt))
    differs = first.request.prompt_array[:length] != second.request.prompt_array[:length]
    return int(np.argmax(differs)) if differs.any() else length


def with_best_source(sequence: Sequence, running: list[Sequence]) -> Prefill:
    best = Prefill(sequence)
    most = len(sequence.request.prompt) - 1  # the last token's pass gives the first logits
    for source in running:
        cached = min(most, shared_length(sequence, source))
        if cached > best.cached:
            best = Prefill(sequence, cached, source)
    return best


def take_group(
    waiting: deque[Sequence], running: list[Sequence], free_rows: int, target: Target
) -> list[Prefill]:
    """The next request, and those after it that fit the same pass with little padding."""
    chunk = PREFILL_CHUNK[target.device.type]
    most_padding = MOST_PADDING[target.device.type]
    if target.shape.is_recurrent:  # its state holds only a row's end, and would take in padding
        running = []
        most_padding = 0

    group = [with_best_source(waiting.popleft(), running)]
    while waiting and len(group) < free_rows:
        candidate = with_best_source(waiting[0], running)
        widths = [each.uncached for each in (*group, candidate)]
        padded = len(widths) * max(widths)
        if padded > min(chunk, (1 + most_padding) * sum(widths)):
            break
        gain = shared_length(candidate.sequence, group[0].sequence) - candidate.cached
        if gain >= WORTH_WAITING and not target.shape.is_recurrent:
            break
        group.append(candidate)
        waiting.popleft()
    return group
