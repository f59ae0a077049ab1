"""The engine: the one scheduler behind generating, streaming, eval and regeneration.

Requests are submitted at any time, each with its own sampling, and wait for a row of the batch.
A call of `step` does one of two things:

- If requests wait and rows are free, it prefills some of them, which gives their first tokens.
- Otherwise it decodes. The planner turns each row's guesses into a tree, and the model runner
  verifies all trees in one pass of the target. Each row gains its accepted guesses and one more
  token, and gets the draft's guesses for the next step.

Plain decoding is the same loop with no proposer, where each tree is only its anchor. The engine
sees token ids only, and one thread drives it.
"""

from collections import deque
from collections.abc import Iterable, Iterator

from blockdraft.errors import InputError
from blockdraft.inference.lookup import NgramLookup
from blockdraft.inference.planner import ChainPlanner, Planner
from blockdraft.inference.prefill import take_group
from blockdraft.inference.proposer import Proposer
from blockdraft.inference.runner import ModelRunner, StepResult
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target.adapter import Target

SPECULATIVE_BATCH = 8  # with a block in each row, a few rows already fill a pass


class Engine:
    def __init__(
        self,
        target: Target,
        proposer: Proposer | None = None,
        planner: Planner | None = None,
        max_batch_size: int = 1,
        trace_taps: tuple[int, ...] = (),
    ) -> None:
        """By default it verifies the proposer's chain, as serving engines do.

        With `trace_taps` and no proposer, sequences record what a draft learns from.
        """
        self.target = target
        self.proposer = proposer
        self.planner = planner or ChainPlanner()
        self.max_batch_size = max_batch_size
        self.runner = ModelRunner(target, proposer, trace_taps)
        self.waiting: deque[Sequence] = deque()
        # In the order of the KV cache's rows. A finished sequence marks a free row.
        self.rows: list[Sequence] = []
        self.row_limit = 0  # how many rows the KV cache was reserved for
        self.cache_fits_all = True  # false from a submission until the cache is sized for it

    @property
    def has_work(self) -> bool:
        return bool(self.waiting) or not all(sequence.finished for sequence in self.rows)

    def submit(self, request: Request) -> Sequence:
        """Queue a request. The sequence grows as `step` is called."""
        limit = self.target.shape.context_limit
        if not 0 < len(request.prompt) < limit or request.max_new_tokens < 1:
            raise InputError(
                f"A request needs a prompt of 1 to {limit - 1} tokens, and at least one new token."
            )
        sequence = Sequence(request, min(request.max_new_tokens, limit - len(request.prompt)))
        self.waiting.append(sequence)
        self.cache_fits_all = False
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """End a sequence where it stands, and free its row."""
        if sequence.finished:
            return
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        sequence.finish("abort")
        self._release_if_idle()

    def step(self) -> list[Sequence]:
        """Run one prefill or one decoding step. Returns the sequences that grew."""
        if not self.has_work:
            return []
        self._close_gaps()
        if not self.cache_fits_all:
            self._reserve()
        free_rows = self.row_limit - len(self.rows)
        can_admit = self.waiting and self.cache_fits_all and free_rows > 0
        grown = self._prefill(free_rows) if can_admit else self._decode()
        self._release_if_idle()
        return grown

    def run(self) -> Iterator[Sequence]:
        """Step until all is finished, and yield each sequence whenever it grows."""
        while self.has_work:
            yield from self.step()

    def generate(self, requests: Iterable[Request]) -> list[Sequence]:
        """Finished sequences, in the order of their requests."""
        sequences = [self.submit(request) for request in requests]
        while self.has_work:
            self.step()
        return sequences

    def _reserve(self) -> None:
        """Size the KV cache for all sequences. If the running ones would no longer fit beside a
        long newcomer, it waits until enough of them have finished."""
        sequences = [*self.rows, *self.waiting]
        # A tree's nodes take slots in the cache, also where they reach past the answer's end.
        block = 1 + self.proposer.guesses if self.proposer else 1
        capacity = max(each.max_length for each in sequences) + max(block, self.planner.max_width)
        rows = min(self.max_batch_size, len(sequences))
        capacity = self.runner.round_capacity(rows, capacity)
        rows = min(rows, self.target.rows_that_fit(capacity))
        if rows >= len(self.rows):
            self.runner.reserve(rows, capacity, keep_content=bool(self.rows))
            self.row_limit = rows
            self.cache_fits_all = True

    def _prefill(self, free_rows: int) -> list[Sequence]:
        first_row = len(self.rows)
        prefills = take_group(self.waiting, self.rows, free_rows, self.target)
        for row, prefill in enumerate(prefills, first_row):
            if prefill.source is not None:
                self.runner.move(self.rows.index(prefill.source), row, prefill.cached)

        group = [prefill.sequence for prefill in prefills]
        self.rows += group
        results = self.runner.prefill(prefills, first_row, self._wants_proposals(group))
        for sequence, result in zip(group, results, strict=True):
            if self.planner.uses_lookup:
                sequence.lookup = NgramLookup(sequence.request.prompt)
            self._emit(sequence, result)
        return group

    def _decode(self) -> list[Sequence]:
        batch = list(self.rows)
        # A recurrent layer can follow only one path.
        trees, width = self.planner.plan(batch, may_branch=not self.target.shape.is_recurrent)
        results = self.runner.decode(batch, trees, width, self._wants_proposals(batch))
        for sequence, tree, result in zip(batch, trees, results, strict=True):
            sequence.produced.append(self._emit(sequence, result))
            self.planner.learn(tree, result.tokens)
        return batch

    def _wants_proposals(self, batch: list[Sequence]) -> bool:
        # Under rejection sampling the tokens depend on the draft, so it may not skip a step.
        return self.planner.wants_proposals or any(each.rule.draws_chain for each in batch)

    def _emit(self, sequence: Sequence, result: StepResult) -> int:
        """Returns how many tokens the sequence took."""
        sequence.lattice = result.lattice
        if result.trace is not None:
            sequence.traces.append(result.trace)
        return sequence.extend(result.tokens, self.target.stop_ids)

    def _close_gaps(self) -> None:
        """Move the last sequences into the rows of finished ones, as a pass needs no gaps."""
        row = 0
        while row < len(self.rows):
            if not self.rows[row].finished:
                row += 1
                continue
            last = self.rows.pop()
            if row < len(self.rows) and not last.finished:
                self.rows[row] = last
                self.runner.move(len(self.rows), row, last.anchor_position)

    def _release_if_idle(self) -> None:
        if not self.has_work:
            self.rows.clear()
            self.runner.release()
