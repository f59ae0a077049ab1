"""From the engine's finished sequences to the run folder, in a thread that keeps the disk's waits
away from the engine."""

import threading
from collections import deque
from queue import SimpleQueue
from typing import NamedTuple

import torch

from blockdraft.console import note
from blockdraft.data.loops import LoopStop
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError, first_line
from blockdraft.inference.sequence import Sequence
from blockdraft.serve.learning.recent_features import RecentFeatures
from blockdraft.serve.learning.shard_log import ShardLog
from blockdraft.target.trace import Trace

HELD_OUT_EVERY = 10  # by the prompt's hash, so that a repeated prompt stays on its side
MOST_WAITING_BYTES = 2**30  # a disk that falls further behind loses the next answers
REMEMBERED = 1024


def learnable_length(answer: list[int]) -> int:
    """As in `prepare`, an answer ends where it has begun to loop."""
    is_looping = LoopStop()
    so_far: list[int] = []
    for token in answer:
        so_far.append(token)
        if is_looping(so_far):
            break
    return len(so_far)


def cut_to(trace: Trace, sample: Sample) -> Trace:
    answer = len(sample.ids) - sample.start
    features = trace.features[: len(sample.ids) - 1]
    return Trace(features, trace.top_ids[:answer], trace.top_logits[:answer])


class Finished(NamedTuple):
    prompt: list[int]
    answer: list[int]
    trace: Trace | None  # None if it is too large to store

    @property
    def nbytes(self) -> int:
        return 8 * len(self.prompt) + (self.trace.features.nbytes if self.trace else 0)


class Recorder:
    def __init__(self, shards: ShardLog, features: RecentFeatures) -> None:
        self.shards = shards
        self.features = features
        self.waiting: SimpleQueue[Finished | None] = SimpleQueue()
        self.queued_bytes = 0  # ever; each thread adds to one of these two
        self.handled_bytes = 0
        self.recent: deque[int] = deque(maxlen=REMEMBERED)  # hashes of answers without features
        self.warned: set[str] = set()
        self.thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self.thread.start()

    def record(self, sequence: Sequence) -> None:
        """For the engine's thread. It never waits."""
        if len(sequence.tokens) < 2:  # the first token comes from the prefill, and is never guessed
            return
        if self.queued_bytes - self.handled_bytes > MOST_WAITING_BYTES:
            self._warn_once("slow", "the disk is too slow for the traffic, so some of it is lost")
            return
        finished = self.taken_from(sequence)
        self.queued_bytes += finished.nbytes
        self.waiting.put(finished)

    def close(self) -> None:
        """Store those that wait."""
        self.waiting.put(None)
        self.thread.join()

    def taken_from(self, sequence: Sequence) -> Finished:
        trace = None
        if self.features.takes(len(sequence.ids)):
            trace = Trace.join(sequence.traces)
        return Finished(sequence.request.prompt, sequence.tokens, trace)

    def store(self, finished: Finished) -> None:
        prompt, answer, trace = finished
        answer = answer[: learnable_length(answer)]
        ids = torch.tensor(prompt + answer)
        held_out = Sample(ids, len(prompt)).fingerprint % HELD_OUT_EVERY == 0
        is_cut = answer[-1] not in self.features.target.stop_ids
        sample = Sample(ids, len(prompt), held_out, is_cut)
        key = hash((*prompt, *answer))
        if key in self.recent or self.features.find(sample):  # the very same answer again
            return

        has_features = trace is not None and self.features.add(sample, cut_to(trace, sample))
        if not has_features:
            self.recent.append(key)
            self._warn_once(
                "long",
                "long answers have no room for their features, and serve only lookup. "
                "Raise --learn-gb, or free some disk",
            )
        self.shards.append(sample, has_features)

    def _run(self) -> None:
        """An answer that fails is lost, and the next gets its chance."""
        while (finished := self.waiting.get()) is not None:
            try:
                self.store(finished)
            except (OSError, InputError) as error:
                self._warn_once("write", f"answers cannot be stored: {first_line(error)}")
            self.handled_bytes += finished.nbytes
            del finished  # or its features would stay until the next comes

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            note(f"Warning: {message}.")
