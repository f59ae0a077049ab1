"""The one thread that drives the engine, for requests that come from any other.

A handler submits requests and gets a `Generation` for each. After every step the thread publishes
how far each has come, and wakes its handler. Nothing is queued for a handler, so one that reads
slowly holds only its own answer's tokens, and delays no one.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple, Self

from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.serve.errors import ApiError, log_fault
from blockdraft.serve.metrics import Metrics
from blockdraft.serve.workers import release_workers


class Progress(NamedTuple):
    token_count: int = 0
    finish_reason: str | None = None  # a sequence's, or "error" if the engine is gone
    cached_tokens: int = 0
    predicted_tokens: int = 0


@dataclass(eq=False)
class Generation:
    """What another thread may read of a sequence: `progress`, and `tokens` up to its count."""

    request: Request
    wake: Callable[[], object]
    arrived: float
    tokens: list[int] = field(default_factory=list)
    progress: Progress = field(default_factory=Progress)
    is_cancelled: bool = False
    counted_passes: int = 0


class Scheduler:
    """Its thread runs inside a `with` block."""

    def __init__(
        self,
        engine: Engine,
        max_queue: int,
        metrics: Metrics | None = None,
        on_finished: Callable[[Sequence], None] | None = None,
    ) -> None:
        """`on_finished` runs in the thread, for each sequence that ends by a stop or a limit."""
        self.engine = engine
        self.capacity = engine.max_batch_size + max_queue
        self.metrics = metrics or Metrics()
        self.on_finished = on_finished
        self.idle = threading.Event()  # set while no request is in flight
        self.idle.set()
        self.has_failed = False
        self._thread = threading.Thread(target=self._run, name="engine")
        self._active: dict[Sequence, Generation] = {}  # the thread's own
        self._changed = threading.Condition()  # guards all below
        self._is_stopping = False
        self._in_flight = 0
        self._open: set[Generation] = set()
        self._arrivals: list[Generation] = []
        self._replacements: list[tuple[Callable[[], Engine], Future[None]]] = []

    def __enter__(self) -> Self:
        release_workers()  # of the thread that loaded the models
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()
        self._thread.join()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive() and not self._is_stopping

    def check_running(self) -> None:
        if not self.is_running:
            raise ApiError("The engine has stopped.", status=HTTPStatus.SERVICE_UNAVAILABLE)

    @contextmanager
    def in_flight(self) -> Iterator[None]:
        """Around a handler, from before it reads the body. So the queue bounds bodies too."""
        with self._changed:
            self._check_room(self._in_flight + 1)
            self._in_flight += 1
            self.idle.clear()
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= 1
                if not self._in_flight:
                    self.idle.set()

    def submit(
        self, requests: list[Request], wake: Callable[[], object], arrived: float | None = None
    ) -> list[Generation]:
        """All or none. `wake` is called in the thread whenever one of them has progressed."""
        generations = [Generation(each, wake, arrived or time.monotonic()) for each in requests]
        with self._changed:
            self._check_room(len(self._open) + len(generations))
            self._open.update(generations)
            self._arrivals += generations
            self.metrics.waiting.inc(len(generations))
            self._changed.notify()
        return generations

    def cancel(self, generations: list[Generation]) -> None:
        """Free their rows, or their places in the queue. They wake no one any more."""
        with self._changed:
            for generation in generations:
                generation.is_cancelled = True

    def replace_engine(self, make: Callable[[], Engine]) -> Future[None]:
        """As soon as no sequence runs, the thread closes the engine and calls `make` for the next.

        The future is done then, or is cancelled if the thread ends first.
        """
        replaced: Future[None] = Future()
        with self._changed:
            if self._is_stopping:
                replaced.cancel()
            else:
                self._replacements.append((make, replaced))
                self._changed.notify()
        return replaced

    def _check_room(self, count: int) -> None:
        self.check_running()
        if count > self.capacity:
            raise ApiError(
                "The server's queue is full. Try again, or raise its --max-queue.",
                code="queue_full",
                status=HTTPStatus.TOO_MANY_REQUESTS,
            )

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                if self._replacements and not self._active:
                    self._replace()
                self._take_arrivals()
                self._drop_cancelled()
                self._step()
            self.engine.close()
        except Exception as error:  # noqa: BLE001 (the thread ends, and so does the server)
            self.has_failed = True
            log_fault("The engine", error)
        finally:
            self._end_all()

    def _wait_for_work(self) -> bool:
        """False once the thread is to end."""
        if not self._open:
            release_workers()
        with self._changed:
            self._changed.wait_for(lambda: self._open or self._replacements or self._is_stopping)
            return not self._is_stopping

    def _replace(self) -> None:
        make, replaced = self._replacements[0]
        self.engine.close()
        self.engine = make()
        with self._changed:
            del self._replacements[0]
        replaced.set_result(None)

    def _take_arrivals(self) -> None:
        with self._changed:
            arrivals = self._arrivals
            self._arrivals = []
        for generation in arrivals:
            sequence = self.engine.submit(generation.request)
            generation.tokens = sequence.tokens
            self._active[sequence] = generation

    def _drop_cancelled(self) -> None:
        for sequence, generation in list(self._active.items()):
            if generation.is_cancelled:
                self.engine.abort(sequence)
                self._publish(sequence)

    def _step(self) -> None:
        self._count_rows()
        begun = time.perf_counter()
        grown = self.engine.step()
        self.metrics.busy_seconds.inc(time.perf_counter() - begun)
        self._count_rows()
        for sequence in grown:
            self._publish(sequence)
        for sequence in grown:
            if sequence.finished and self.on_finished is not None:
                self.on_finished(sequence)

    def _count_rows(self) -> None:
        unfinished = sum(not sequence.finished for sequence in self._active)
        with self._changed:
            self.metrics.waiting.set(len(self.engine.waiting) + len(self._arrivals))
        self.metrics.running.set(unfinished - len(self.engine.waiting))

    def _publish(self, sequence: Sequence) -> None:
        """It is counted first, so that a client finds its answer in the metrics."""
        generation = self._active[sequence]
        progress = Progress(
            len(sequence.tokens),
            sequence.finish_reason,
            sequence.cached_tokens,
            sequence.predicted_tokens,
        )
        self._count(generation, progress, sequence.produced)
        with self._changed:
            if sequence.finished:
                del self._active[sequence]
                self._open.remove(generation)
            self._tell(generation, progress)

    def _count(self, generation: Generation, now: Progress, produced: list[int]) -> None:
        metrics = self.metrics
        before = generation.progress
        if now.token_count and not before.token_count:
            metrics.first_token_seconds.observe(time.monotonic() - generation.arrived)
            metrics.prompt_tokens.inc(len(generation.request.prompt))
            metrics.cached_tokens.inc(now.cached_tokens)
        metrics.generated_tokens.inc(now.token_count - before.token_count)
        for tokens in produced[generation.counted_passes :]:
            metrics.count_pass(tokens)
        generation.counted_passes = len(produced)
        if now.finish_reason is not None:
            metrics.predicted_tokens.inc(now.predicted_tokens)
            metrics.finished.labels(now.finish_reason).inc()

    def _tell(self, generation: Generation, progress: Progress) -> None:
        """Under the lock, since the event loop of a handler that has cancelled may be closed."""
        generation.progress = progress
        if not generation.is_cancelled:
            generation.wake()

    def _end_all(self) -> None:
        """No one may wait for a thread that has ended."""
        with self._changed:
            self._is_stopping = True
            for generation in self._open:
                self._tell(generation, generation.progress._replace(finish_reason="error"))
            self._open.clear()
            for _, replaced in self._replacements:
                replaced.cancel()
