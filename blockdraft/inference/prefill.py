"""Which waiting requests are prefilled together, and which parts of their prompts need no pass.

Prompts often start alike, with a system prompt or a template. What a running sequence has already
computed is copied from its place in the KV cache.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockdraft.inference.sequence import Sequence
from blockdraft.target.adapter import PREFILL_CHUNK, Target, device_kind

MOST_PADDING = {"cpu": 0.02, "cuda": 0.5}  # as a share of the tokens that need the pass
WORTH_WAITING = 16  # tokens that a prompt could copy from another, if that went first


class Prefill(NamedTuple):
    sequence: Sequence
    cached: int = 0  # tokens at the start of its prompt that are copied
    source: Sequence | None = None  # from this running sequence

    @property
    def uncached(self) -> int:
        """The tokens that need the pass. After a preemption, those of its answer are among them."""
        return self.sequence.anchor_position + 1 - self.cached

    def with_copied(self, computed: Tensor) -> Tensor:
        """The features that its trace lacks, from those of the tokens that were computed."""
        if self.sequence.tokens:
            return computed[-1:].clone()
        missing = len(self.sequence.request.prompt) - len(computed)
        copied = [self.source.traces[0].features[:missing]] if self.source else []
        return torch.cat([*copied, computed])


def shared_length(first: Sequence, second: Sequence) -> int:
    """Of their prompts' common prefix."""
    length = min(len(first.request.prompt), len(second.request.prompt))
    differs = first.request.prompt_array[:length] != second.request.prompt_array[:length]
    return int(np.argmax(differs)) if differs.any() else length


def with_best_source(
    sequence: Sequence, running: list[Sequence], least: int = 1, window: int | None = None
) -> Prefill:
    """It copies the longest prefix that it can, if that has at least `least` tokens.

    `window` is that of a draft whose cache forgets older tokens.
    """
    best = Prefill(sequence)
    prompt = sequence.request.prompt
    most = len(prompt) - 1  # the last token's pass gives the first logits
    for source in running:
        # One token rules out most sources, and a large batch has many.
        if source.request.prompt[least - 1 : least] != prompt[least - 1 : least]:
            continue
        if source.request.cache_salt != sequence.request.cache_salt:
            continue
        cached = min(most, shared_length(sequence, source))
        if window is not None and source.anchor_position > max(window, len(prompt)):
            cached = min(cached, len(prompt) - window)  # the source has forgotten part of the rest
        if cached >= least:
            best = Prefill(sequence, cached, source)
            least = cached + 1
        if cached == most:  # no other source can give more
            break
    return best


def could_copy_more(candidate: Prefill, first: Prefill) -> bool:
    """Whether it should wait for the next pass, and copy from the first of this one."""
    return shared_length(candidate.sequence, first.sequence) - candidate.cached >= WORTH_WAITING


def take_group(
    waiting: deque[Sequence],
    running: list[Sequence],
    free_rows: int,
    target: Target,
    window: int | None = None,
) -> list[Prefill]:
    """The next request, and those after it that fit the same pass with little padding."""
    chunk = PREFILL_CHUNK[device_kind(target.device)]
    most_padding = MOST_PADDING[device_kind(target.device)]
    if target.shape.is_recurrent:  # its state holds only a row's end, and would take in padding
        running = []
        most_padding = 0

    group = [with_best_source(waiting.popleft(), running, window=window)]
    while waiting and len(group) < free_rows:
        candidate = with_best_source(waiting[0], running, window=window)
        widths = [each.uncached for each in (*group, candidate)]
        padded = len(widths) * max(widths)
        if padded > min(chunk, (1 + most_padding) * sum(widths)):
            break
        if could_copy_more(candidate, group[0]) and not target.shape.is_recurrent:
            break
        group.append(candidate)
        waiting.popleft()
    return group
