"""The thread that learns while the server is idle. It waits wherever it is when a request comes.

Each turn of its loop does the first of these that is due:

1. Index the served answers anew, for lookup.
2. Write the report on the draft that last went live.
3. Try the new weights on held-out answers. If they beat those in service, they take their place.
4. Take a training step, if the answers have earned one.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Self

import torch

from blockdraft.console import note
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError, first_line
from blockdraft.inference.models import for_decoding
from blockdraft.serve.errors import log_fault
from blockdraft.serve.learning.indexing import Indexer
from blockdraft.serve.learning.promotion import replayed, reported_step, write_report
from blockdraft.serve.learning.recent_features import FeaturesGone
from blockdraft.serve.learning.training import Training
from blockdraft.serve.live import LiveModels
from blockdraft.serve.scheduler import Scheduler
from blockdraft.serve.workers import release_workers
from blockdraft.yielding import yielding

POLL_SECONDS = 0.1
FEWEST_HELD_OUT = 4  # answers; with fewer, no weights go live
MOST_HELD_OUT = 32  # the newest


class Learner:
    """Its thread runs inside a `with` block, at whose end it saves the step that it has reached."""

    def __init__(
        self, training: Training, indexer: Indexer, live: LiveModels, scheduler: Scheduler
    ) -> None:
        self.training = training
        self.indexer = indexer
        self.live = live
        self.scheduler = scheduler
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self._run, name="learner")
        self.is_working = True
        self.reported_step = reported_step(training.run)

        metrics = scheduler.metrics
        self.swaps = metrics.counter("learn_swaps", "New weights that went into service")
        gauges: list[tuple[str, str, Callable[[], float]]] = [
            ("answers", "Answers that were ever stored", lambda: training.shards.manifest.cursor),
            ("feature_bytes", "Disk of the stored features", lambda: training.features.used_bytes),
            ("step", "Training steps so far", lambda: training.state.step),
            ("earned_steps", "Steps that are still to take", lambda: training.earned_steps),
            ("draft_step", "The step of the weights in service", lambda: training.state.best_step),
            ("working", "1 while the learner has work to do", lambda: self.is_working),
            ("running", "0 once learning has stopped for an error", self.thread.is_alive),
        ]
        for name, text, read in gauges:
            metrics.gauge(f"learn_{name}", text).set_function(read)

    def __enter__(self) -> Self:
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        self.thread.join()

    def _run(self) -> None:
        """Whatever ends learning, the server goes on with the guesses that it has."""
        try:
            with yielding(self._wait_for_idle):
                while not self.stopping.is_set():
                    self._wait_for_idle()
                    self._take_turn()
                self._finish()
        except (OSError, InputError, torch.OutOfMemoryError) as error:
            note(f"Warning: learning has stopped until the next start: {first_line(error)}.")
        except Exception as error:  # noqa: BLE001 (its message might quote a prompt)
            log_fault("Learning", error)
        finally:
            self.is_working = False

    def _finish(self) -> None:
        if self.training.unsaved_steps:
            self.training.save_checkpoint()
            note(f"Saved step {self.training.state.step:,}.")
        if self._is_report_due:
            with suppress(FeaturesGone):
                self._report()

    @property
    def _is_report_due(self) -> bool:
        return self.training.state.best_step not in (0, self.reported_step)

    def _wait_for_idle(self) -> None:
        idle = self.scheduler.idle
        while not (idle.is_set() or self.stopping.is_set()):
            release_workers()
            idle.wait(POLL_SECONDS)

    def _take_turn(self) -> None:
        work = self._due_work()
        self.is_working = work is not None or self.indexer.is_stale
        if work is None:
            release_workers()
            self.stopping.wait(POLL_SECONDS)
            return
        try:
            work()
        except FeaturesGone:
            self.training.read_answers()

    def _due_work(self) -> Callable[[], None] | None:
        training = self.training
        if self.indexer.is_due:
            return self._index
        if self._is_report_due:
            return self._report
        if training.is_trial_due:
            return self._try_weights
        if training.is_step_due:
            return training.step
        if training.has_unread_answers:
            return training.read_answers
        return None

    def _index(self) -> None:
        if (corpus := self.indexer.index()) is not None:
            self.live.use_corpus(corpus, self.scheduler)

    def _try_weights(self) -> None:
        training = self.training
        features = training.features
        held_out = self._held_out()
        if len(held_out) < FEWEST_HELD_OUT:
            note(
                f"Step {training.state.step:,} cannot be tried: that takes {FEWEST_HELD_OUT} "
                f"held-out answers, and there are {len(held_out)}. More distinct prompts add some."
            )
            training.end_trial()
            return

        draft = training.candidate(held_out)
        current = self.live.models
        served = for_decoding(deepcopy(draft), current.target)
        candidate = replace(current, draft=served)
        nodes = self.live.nodes or 1 + draft.config.guesses
        before = replayed(current, held_out, features, nodes)
        after = replayed(candidate, held_out, features, nodes)
        has_won = after.beats(before)
        outcome = "goes live" if has_won else "stays out of service"
        note(
            f"Step {training.state.step:,} {outcome}: {after.tokens_per_pass:.2f} tokens a pass "
            f"against {before.tokens_per_pass:.2f}, on {len(held_out)} held-out answers."
        )
        training.end_trial(best=draft if has_won else None)
        if has_won:
            self.live.use_draft(served, self.scheduler)
            self.swaps.inc()

    def _report(self) -> None:
        training = self.training
        if held_out := self._held_out():
            write_report(training.run, self.live.models, held_out, training.features)
        self.reported_step = training.state.best_step

    def _held_out(self) -> list[Sample]:
        return self.training.features.samples(held_out=True)[:MOST_HELD_OUT]
