"""The model runner over a flat KV cache, which a GPU uses in bf16.

Each sequence has its own range of slots (`admission.py`), whatever row of the batch it is in.
Prompts are prefilled side by side in one row, and a decoding step is the same as over rows.
"""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from blockdraft.devices import send
from blockdraft.inference.prefill import Prefill
from blockdraft.inference.runner import ModelRunner, power_of_two
from blockdraft.inference.sequence import Sequence
from blockdraft.target.adapter import PREFILL_CHUNK
from blockdraft.target.cache import FlatCache, KVCache, Span
from blockdraft.target.packing import Piece

SHORTEST_BOUND = 1024  # keys
USED_SHARE = 0.95  # of the free memory; the allocator rounds up, and libraries take some
# What a pass holds beside the cache. These are generous.
STATES_PER_TOKEN = 12  # of the hidden size, beside the features
MLP_STATES_PER_TOKEN = 4
BYTES_PER_LOGIT = 64  # sampling's copies, once for eager steps and once in the graphs' pool


class FlatRunner(ModelRunner):
    pads_into_rows = False

    def _run_prompts(self, prefills: list[Prefill], first_row: int) -> tuple[Tensor, list[Tensor]]:
        pieces = []
        for sequence, cached, _ in prefills:
            ids = torch.tensor(sequence.ids[cached:])
            pieces.append(Piece(ids, cached, sequence.slots.start))
        widths = [each.uncached for each in prefills]
        ends = list(accumulate(widths))

        last_states = []
        recorded = []
        done = 0
        for span, hidden, features in self.target.prefill_packed(pieces, self.cache, self.taps):
            count = hidden.shape[1]
            if last_tokens := [end - 1 - done for end in ends if done < end <= done + count]:
                last_states.append(hidden[0, send(torch.tensor(last_tokens), self.device)])
            done += count
            if self.proposer:
                self.proposer.observe(features, span, self.draft_cache)
            if self.records_traces:
                recorded.append(features[0].bfloat16().cpu())
        computed = torch.cat(recorded).split(widths) if recorded else ()
        whole = [each.with_copied(own) for each, own in zip(prefills, computed, strict=False)]
        return torch.cat(last_states)[:, None], whole

    def _passes(
        self, sequence: Sequence, row: int, ids: Tensor, start: int
    ) -> Iterator[tuple[Span, Tensor, Tensor]]:
        piece = Piece(ids, start, sequence.slots.start)
        return self.target.prefill_packed([piece], self.cache, self.taps)

    def _cache_row(self, row: int) -> int:
        return 0

    def _key_bound(self, end: int) -> int:
        """It costs no reads. The kernel only divides the keys among its processors by it."""
        return power_of_two(max(end, SHORTEST_BOUND))

    def can_graph(self, rows: int) -> bool:
        return self.target.uses_graphs

    def slots_that_fit(self, rows: int, width: int, promised_bytes: int = 0) -> int:
        """In the memory that is free and not promised, beside the passes of a batch this large."""
        shape = self.target.shape
        states = (STATES_PER_TOKEN + 3 * len(self.taps)) * shape.hidden_size
        per_token = (states + MLP_STATES_PER_TOKEN * shape.mlp_size) * self.target.dtype.itemsize
        working = per_token * max(PREFILL_CHUNK["cuda"], rows * width)
        working += BYTES_PER_LOGIT * rows * width * shape.vocab_size

        free = self.target.free_bytes() - promised_bytes
        slot_bytes = self.target.probed.bytes_per_token()
        if self.proposer:
            slot_bytes += self.proposer.bytes_per_token
        # A large batch is seldom given the widest trees, so their logits get at most half.
        return int(max(free / 2, USED_SHARE * free - working) // slot_bytes)

    def reserve(self, rows: int, capacity: int, keep_content: bool = False) -> None:
        """Make room for this many sequences, which share this many slots."""
        if rows <= len(self.seen) and capacity <= self.cache.capacity:
            return
        self.graphs = None
        if capacity > self.cache.capacity:
            if not keep_content:
                self.release()
            with self.no_grad():
                self.cache = self.cache.resized(1, capacity)
                self.draft_cache = self.draft_cache.resized(1, capacity)
        self._set_rows(rows)

    def move(self, source: int, destination: int, length: int) -> None:
        """A sequence takes its slots with it to another row."""
        with self.no_grad():
            self.seen[destination] = self.seen[source]

    def swap(self, first: int, second: int, first_length: int, second_length: int) -> None:
        self.move(second, first, second_length)

    def copy_slots(self, source: int, destination: int, length: int) -> None:
        with self.no_grad():
            self.cache.move(source, destination, length)
            self.draft_cache.move(source, destination, length)

    def _empty_caches(self) -> tuple[KVCache, KVCache]:
        return self.target.new_flat_cache(0), FlatCache(1, 0)
