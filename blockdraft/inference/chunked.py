"""Chunked prefill: a prompt goes through the target a piece at a time, from its cached prefix on.

Each chunk enters the prefix cache at once, and the cache is asked again before the next. So prompts
that arrive together share their work too.
"""

from functools import partial

import torch
from torch import Tensor

from blockdraft.inference.prefix_cache import Computed, Prefix, PrefixCache, salted
from blockdraft.inference.runner import ModelRunner, StepResult
from blockdraft.inference.sequence import Sequence

# A recurrent state is saved this many tokens before a prompt's end. The next turn repeats the
# prompt, but a chat template may open a past answer otherwise than a new one.
OPENING_TOKENS = 16
WORTH_A_STATE = 32  # shared tokens past the last saved state


def between(pieces: list[Tensor], start: int, stop: int) -> Tensor:
    """A slice of the pieces' concatenation."""
    found = []
    offset = 0
    for piece in pieces:
        if start < offset + len(piece) and offset < stop:
            found.append(piece[max(0, start - offset) : stop - offset])
        offset += len(piece)
    return torch.cat(found)


class ChunkedPrefill:
    def __init__(self, runner: ModelRunner, size: int, prefix_cache: PrefixCache | None) -> None:
        self.runner = runner
        self.size = size
        self.prefix_cache = prefix_cache
        self.is_recurrent = runner.target.shape.is_recurrent
        self.turns = 0
        if prefix_cache is not None:
            prefix_cache.use_for((runner.target, runner.taps))
            runner.keeps_features = True

    def choose(self, prefilling: list[Sequence]) -> Sequence:
        """In turns the one with the fewest tokens left, so that a short prompt does not wait for a
        long one, and the oldest, so that a long one ends."""
        self.turns += 1
        if self.turns % 2 and len(prefilling) > 1:
            return min(prefilling, key=self._tokens_left)
        return min(prefilling, key=lambda each: each.arrival)

    def advance(self, sequence: Sequence, row: int, propose: bool) -> StepResult | None:
        """Run one chunk. The last one gives the next token."""
        ids = sequence.ids
        prefix = self._find(sequence)
        self._restore(sequence, row, prefix)

        start = sequence.held_tokens
        state_stops = [stop for stop in self._state_stops(len(ids), prefix) if stop > start]
        stop = min(start + self.size, len(ids), *state_stops)
        hidden, features = self.runner.run_chunk(sequence, row, start, stop)
        sequence.features.append(features)
        sequence.prefilled = stop
        if stop in state_stops or not self.is_recurrent:
            self.store(sequence, row)
        if stop < len(ids):
            return None

        untraced = []
        if self.runner.records_traces:
            first = stop - 1 if sequence.tokens else 0  # a preempted one has traces of the others
            untraced = [between(sequence.features, first, stop)]
        sequence.prefilled = None
        if self.prefix_cache is None:
            sequence.features.clear()
        return self.runner.first_tokens([sequence], row, hidden, untraced, propose)[0]

    def store(self, sequence: Sequence, row: int, state_fits: bool = True) -> None:
        """Put what its row holds into the prefix cache.

        A recurrent state does not fit a sequence that stopped in the middle of an accepted path.
        """
        if self.prefix_cache is None or not sequence.held_tokens:
            return
        if self.is_recurrent and not state_fits:
            return
        with self.runner.no_grad():
            state = self.runner.cache.state_of(row) if self.is_recurrent else None
            ids = salted(sequence.ids[: sequence.held_tokens], sequence.request.cache_salt)
            self.prefix_cache.store(ids, partial(self._read, sequence, row), state)

    def _read(self, sequence: Sequence, row: int, start: int, stop: int) -> Computed:
        kv = self.runner.kv_of(sequence, row, start, stop)
        return Computed(kv, between(sequence.features, start, stop))

    def _find(self, sequence: Sequence) -> Prefix:
        """Without the last token, whose pass gives the logits."""
        if self.prefix_cache is None:
            return Prefix([], None, 0)
        ids = salted(sequence.ids[:-1], sequence.request.cache_salt)
        return self.prefix_cache.find(ids, needs_state=self.is_recurrent)

    def _tokens_left(self, sequence: Sequence) -> int:
        return sequence.anchor_position - max(sequence.held_tokens, self._find(sequence).length)

    def _restore(self, sequence: Sequence, row: int, prefix: Prefix) -> None:
        """Copy into its row what the prefix has beyond the tokens that are there."""
        held = sequence.held_tokens
        if prefix.length <= held:
            return
        stop = 0
        for part in prefix.parts:
            start = stop
            stop += part.length
            if stop > held:
                new = part.part(max(0, held - start))
                self.runner.restore(sequence, row, stop - new.length, new)
                sequence.features.append(new.features)
        if prefix.state is not None:
            with self.runner.no_grad():
                self.runner.cache.set_state(row, prefix.state)
        if not sequence.tokens:
            sequence.cached_tokens += stop - held
        sequence.prefilled = stop

    def _state_stops(self, length: int, prefix: Prefix) -> list[int]:
        """Where a recurrent state is saved: near the end, and where it leaves an earlier text."""
        if self.prefix_cache is None or not self.is_recurrent:
            return []
        stops = [length - OPENING_TOKENS]
        if prefix.shared - prefix.length >= WORTH_A_STATE:
            stops.append(prefix.shared)
        return stops
