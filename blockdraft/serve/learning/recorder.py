"""From the engine's finished sequences to the run folder, in a thread that keeps the disk's waits
away from the engine."""

import threading
from queue import Full, Queue

import torch

from blockdraft.console import note
from blockdraft.data.loops import LoopStop
from blockdraft.data.shards import Sample
from blockdraft.inference.sequence import Sequence
from blockdraft.serve.learning.recent_features import RecentFeatures
from blockdraft.serve.learning.shard_log import ShardLog
from blockdraft.target.trace import Trace

HELD_OUT_EVERY = 10  # by the prompt's hash, so that a repeated prompt stays on its side
MOST_WAITING = 32  # answers; a disk that falls further behind loses the next ones


def learnable_length(answer: list[int]) -> int:
    """As in `prepare`, an answer ends where it has begun to loop."""
    is_looping = LoopStop()
    so_far: list[int] = []
    for token in answer:
        so_far.append(token)
        if is_looping(so_far):
            break
    return len(so_far)


class Recorder:
    def __init__(self, shards: ShardLog, features: RecentFeatures) -> None:
        self.shards = shards
        self.features = features
        self.waiting: Queue[tuple[Sequence, Trace] | None] = Queue(MOST_WAITING)
        self.warned: set[str] = set()
        self.thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self.thread.start()

    def record(self, sequence: Sequence) -> None:
        """For the engine's thread. It never waits."""
        if len(sequence.tokens) < 2:  # the first token comes from the prefill, and is never guessed
            return
        try:
            self.waiting.put_nowait((sequence, Trace.join(sequence.traces)))
        except Full:
            self._warn_once("the disk is too slow for the traffic, so some answers are not stored")

    def close(self) -> None:
        """Store those that wait."""
        self.waiting.put(None)
        self.thread.join()

    def store(self, sequence: Sequence, trace: Trace) -> None:
        prompt = sequence.request.prompt
        answer = sequence.tokens[: learnable_length(sequence.tokens)]
        ids = torch.tensor(prompt + answer)
        held_out = Sample(ids, len(prompt)).fingerprint % HELD_OUT_EVERY == 0
        is_cut = answer[-1] not in self.features.target.stop_ids
        sample = Sample(ids, len(prompt), held_out, is_cut)
        if self.features.find(sample):  # the very same answer again
            return

        top_ids = trace.top_ids[: len(answer)]
        top_logits = trace.top_logits[: len(answer)]
        kept = Trace(trace.features[: len(ids) - 1], top_ids, top_logits)
        has_features = self.features.add(sample, kept)
        if not has_features:
            self._warn_once(
                "long answers have no room for their features, and serve only lookup. "
                "Raise --learn-gb, or free some disk"
            )
        self.shards.append(sample, has_features)

    def _run(self) -> None:
        while (item := self.waiting.get()) is not None:
            try:
                self.store(*item)
            except OSError as error:
                self._warn_once(f"answers cannot be stored ({error.__cause__ or error})", "write")
            del item  # or its features would stay until the next comes

    def _warn_once(self, message: str, kind: str | None = None) -> None:
        if (kind or message) not in self.warned:
            self.warned.add(kind or message)
            note(f"Warning: {message}.")
