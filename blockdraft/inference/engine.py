"""The engine: the one scheduler behind generating, streaming, eval and regeneration.

Requests are submitted at any time, each with its own sampling, and wait for a row of the batch.
A call of `step` does one of two things:

- If waiting requests can be admitted, it prefills them, which gives their first tokens.
- Otherwise it decodes. The planner turns each row's guesses into a tree, and the model runner
  verifies all trees in one pass of the target. Each row gains its accepted guesses and one more
  token, and gets the draft's guesses for the next step.

An engine that serves (`prefix_cache` or `prefill_chunk`) admits otherwise. A request takes a row
at once, with room for its tokens so far (`on_demand.py`), and its prompt is prefilled in chunks
(`chunked.py`), which take turns with decoding steps.

Plain decoding is the same loop with no proposer, where each tree is only its anchor. The engine
sees token ids only, and one thread drives it.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator

from blockdraft.errors import InputError
from blockdraft.inference.admission import FlatAdmission, RowAdmission
from blockdraft.inference.chunked import ChunkedPrefill
from blockdraft.inference.flat_runner import FlatRunner
from blockdraft.inference.lookup import NgramLookup
from blockdraft.inference.on_demand import RowsOnDemand, SlotsOnDemand
from blockdraft.inference.planner import ChainPlanner, Planner
from blockdraft.inference.prediction import Prediction
from blockdraft.inference.prefill import Prefill
from blockdraft.inference.prefix_cache import PrefixCache
from blockdraft.inference.proposer import Proposer
from blockdraft.inference.runner import ModelRunner, StepResult
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.target.adapter import Target, device_kind

SPECULATIVE_BATCH = 8  # with a block in each row, a few rows already fill a pass
STEPS_PER_CHUNK = {"cpu": 2, "cuda": 1}  # of decoding, within a prompt; a CPU's chunk is slow


class Engine:
    def __init__(
        self,
        target: Target,
        proposer: Proposer | None = None,
        planner: Planner | None = None,
        max_batch_size: int = 1,
        trace_taps: tuple[int, ...] = (),
        prefix_cache: PrefixCache | None = None,
        prefill_chunk: int | None = None,
    ) -> None:
        """By default it verifies the proposer's chain, as serving engines do.

        With `trace_taps`, sequences record what a draft learns from. A proposer must read the same.
        `prefill_chunk` is the most tokens of a prompt that one step runs.
        """
        self.target = target
        self.proposer = proposer
        self.planner = planner or ChainPlanner()
        self.max_batch_size = max_batch_size
        width = max(1 + proposer.guesses if proposer else 1, self.planner.max_width)
        self.admission: FlatAdmission | RowAdmission
        self.on_demand: SlotsOnDemand | RowsOnDemand
        if target.is_flat:
            self.admission = FlatAdmission(FlatRunner(target, proposer, trace_taps), width)
            self.on_demand = SlotsOnDemand(self.admission.runner, width, prefix_cache)
        else:
            self.admission = RowAdmission(ModelRunner(target, proposer, trace_taps), width)
            self.on_demand = RowsOnDemand(self.admission.runner, width, prefix_cache)
        self.runner: ModelRunner = self.admission.runner
        self.chunks: ChunkedPrefill | None = None  # if it serves
        if prefix_cache is not None or prefill_chunk is not None:
            size = prefill_chunk or target.shape.context_limit
            self.chunks = ChunkedPrefill(self.runner, size, prefix_cache)
        self.arrivals = 0
        self.due_steps = 0  # of decoding, before the next chunk
        self.refused: tuple[Sequence, ...] = ()  # the last batch that memory had no room for
        self.waiting: deque[Sequence] = deque()
        # In the order of the batch's rows. A finished sequence marks a free row.
        self.rows: list[Sequence] = []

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
        vocabulary = self.target.shape.vocab_size
        if not all(0 <= token < vocabulary for token in request.prediction or ()):
            raise InputError(f"A prediction needs token ids below {vocabulary}.")
        self.arrivals += 1
        remaining_tokens = min(request.max_new_tokens, limit - len(request.prompt))
        sequence = Sequence(request, remaining_tokens, arrival=self.arrivals)
        if self.chunks is not None:
            sequence.prefilled = 0
        self.waiting.append(sequence)
        self.admission.is_sized = False
        return sequence

    def abort(self, sequence: Sequence) -> None:
        """End a sequence where it stands, and free its row."""
        if sequence.finished:
            return
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        else:
            self._store(sequence)
        sequence.finish("abort")
        self._release_if_idle()

    def step(self) -> list[Sequence]:
        """Run one prefill or one decoding step. Returns the sequences that grew, if any."""
        if not self.has_work:
            return []
        self._close_gaps()
        grown = self._step_whole() if self.chunks is None else self._step_in_chunks(self.chunks)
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

    def close(self) -> None:
        """Abort all sequences, and free the KV cache and the CUDA graphs. It can be used again."""
        for sequence in (*self.rows, *self.waiting):
            if not sequence.finished:
                sequence.finish("abort")
                sequence.features.clear()
        self.refused = ()
        self.waiting.clear()
        self.rows.clear()
        self.runner.close()

    def _step_whole(self) -> list[Sequence]:
        if preempted := self.admission.grow(self.rows):
            self.waiting.extendleft(preempted)
            self._close_gaps(preempted)
        prefills = self.admission.admit(self.waiting, self.rows, self.max_batch_size)
        return self._prefill(prefills) if prefills else self._decode(list(self.rows))

    def _step_in_chunks(self, chunks: ChunkedPrefill) -> list[Sequence]:
        self._give_rows()
        prefilling = [each for each in self.rows if each.is_prefilling]
        decoding = len(self.rows) - len(prefilling)
        if decoding and (self.due_steps or not prefilling):
            self.due_steps = max(0, self.due_steps - 1)
            self._put_prefilling_last(decoding)
            return self._decode(self.rows[:decoding])

        sequence = chunks.choose(prefilling)
        row = self.rows.index(sequence)
        result = chunks.advance(sequence, row, self._wants_proposals([sequence]))
        if result is None:
            self.due_steps = STEPS_PER_CHUNK[device_kind(self.target.device)]
            return []
        self.due_steps = 1
        self._begin(sequence, result)
        return [sequence]

    def _give_rows(self) -> None:
        """If the running sequences have outgrown the memory, the newest ones wait again."""
        while self.rows and not self.on_demand.make_room(self.rows, self.max_batch_size):
            self._preempt(max(self.rows, key=lambda each: each.arrival))
        while self.waiting and len(self.rows) < self.max_batch_size:
            batch = *self.rows, self.waiting[0]
            if batch == self.refused:
                return
            if not self.on_demand.make_room(list(batch), self.max_batch_size):
                self.refused = batch
                return
            self.refused = ()
            self.rows.append(self.waiting.popleft())

    def _preempt(self, sequence: Sequence) -> None:
        self._store(sequence)
        self._close_gaps([sequence])
        sequence.prefilled = 0
        sequence.slots = range(0)
        if not sequence.tokens:
            sequence.cached_tokens = 0
        self.waiting.appendleft(sequence)

    def _put_prefilling_last(self, decoding: int) -> None:
        """A decoding step takes the first rows."""
        rows = self.rows
        early = [row for row in range(decoding) if rows[row].is_prefilling]
        late = [row for row in range(decoding, len(rows)) if not rows[row].is_prefilling]
        for first, second in zip(early, late, strict=True):
            self.runner.swap(first, second, rows[first].held_tokens, rows[second].held_tokens)
            rows[first], rows[second] = rows[second], rows[first]

    def _prefill(self, prefills: list[Prefill]) -> list[Sequence]:
        first_row = len(self.rows)
        group = [prefill.sequence for prefill in prefills]
        self.rows += group
        results = self.runner.prefill(prefills, first_row, self._wants_proposals(group))
        for sequence, result in zip(group, results, strict=True):
            self._begin(sequence, result)
        return group

    def _begin(self, sequence: Sequence, result: StepResult) -> None:
        """Take the result of a prefill."""
        if sequence.tokens:  # it was preempted
            sequence.produced.append(self._emit(sequence, result))
            return
        if self.planner.uses_lookup:
            sequence.lookup = NgramLookup(sequence.request.prompt)
        if sequence.request.prediction:
            sequence.prediction = Prediction(sequence.request.prediction)
        self._emit(sequence, result)

    def _decode(self, batch: list[Sequence]) -> list[Sequence]:
        # A recurrent layer can follow only one path.
        trees, width = self.planner.plan(batch, may_branch=not self.target.shape.is_recurrent)
        propose = self._wants_proposals(batch)
        results = self.runner.decode(batch, trees, width, propose, len(batch) == len(self.rows))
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
        taken = sequence.extend(result.tokens, self.target.stop_ids)
        took_all = taken == len(result.tokens)
        if not took_all:
            result = result.cut(taken)
        if result.trace is not None:
            sequence.traces.append(result.trace)
        if result.features is not None:
            sequence.features.append(result.features)
        if sequence.finished:
            self._store(sequence, state_fits=took_all)
        return taken

    def _store(self, sequence: Sequence, state_fits: bool = True) -> None:
        """Before it leaves its row, hand its tokens to the prefix cache."""
        if self.chunks is not None:
            self.chunks.store(sequence, self.rows.index(sequence), state_fits)
            sequence.features.clear()

    def _close_gaps(self, preempted: Collection[Sequence] = ()) -> None:
        """Move the last sequences into the rows of finished ones, as a pass needs no gaps."""
        row = 0
        while row < len(self.rows):
            if not (self.rows[row].finished or self.rows[row] in preempted):
                row += 1
                continue
            last = self.rows.pop()
            if row < len(self.rows) and not (last.finished or last in preempted):
                self.rows[row] = last
                self.runner.move(len(self.rows), row, last.held_tokens)

    def _release_if_idle(self) -> None:
        """An engine that serves keeps its KV cache for the next request."""
        if not self.has_work:
            self.rows.clear()
            self.refused = ()
            if self.chunks is None:
                self.runner.release()
