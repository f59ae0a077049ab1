"""Answers from the target in this process, which fill the feature cache on the way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Protocol

import torch

from blockdraft import ranks
from blockdraft.data.encoding import Encoder
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.data.unanswered import Unanswered
from blockdraft.inference.costs import plain_pass_seconds
from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Sequence
from blockdraft.target.trace import Trace

Report = Callable[[float], None]  # hears how many answers' worth of work is done

ATTENTION_COST = 1.1  # a pass over real contexts, against one over none
CHUNKS_AHEAD = 3  # enough to keep a batch full until a chunk's longest answer ends


class Cost(NamedTuple):
    """Estimated seconds."""

    per_chunk: float = 0.0  # a chunk ends with a few answers that run alone
    per_prompt: float = 0.0


class Answerer(Protocol):
    @property
    def chunks_ahead(self) -> int:
        """How many later chunks it wants to know of."""

    def cost(self, tokens: float) -> Cost:
        """For samples of this length."""

    def check_room(self, tokens: int) -> None:
        """Refuse now what could not be stored for this many tokens."""

    def complete(
        self, samples: list[Sample], report: Report, upcoming: Iterable[Sample] = ()
    ) -> Iterable[Sample | Unanswered]:
        """The same samples in the same order, each with its answer. Only a server misses any.

        It may start on `upcoming` ones, which later calls are likely to ask for.
        """

    def close(self) -> None:
        """Free what it holds."""


@dataclass
class Answer:
    sample: Sample  # without its answer
    sequence: Sequence
    work: float = 0.0  # the share that is done


class Regeneration:
    """An engine that works on later chunks while the last answers of one end.

    An answer follows from its prompt, so it does not matter in which chunk it was begun.
    """

    def __init__(self, encoder: Encoder, features: Features, batch_size: int) -> None:
        self.encoder = encoder
        self.features = features
        taps = features.taps if features.is_filling else ()
        self.engine = Engine(features.target, max_batch_size=batch_size, trace_taps=taps)
        self.answers: dict[bytes, Answer] = {}  # by their prompts

    def answer(
        self, samples: list[Sample], upcoming: Iterable[Sample], report: Report
    ) -> list[Sample]:
        order = samples
        if not self.features.target.is_flat:  # rows of like length waste less attention on padding
            order = sorted(samples, key=attrgetter("start"))
        self._queue([*order, *upcoming])
        by_sequence = {each.sequence: each for each in self.answers.values()}
        asked = [self.answers[key_of(sample)].sequence for sample in samples]
        unfinished = {each for each in asked if not each.finished}

        work = sum(each.work for each in self.answers.values())
        while unfinished:
            for sequence in self.engine.step():
                share = share_of_last_step(sequence)
                by_sequence[sequence].work += share
                work += share
                if sequence.finished:
                    unfinished.discard(sequence)
                    self._store_trace(by_sequence[sequence])
            report(work)
        pairs = zip(samples, asked, strict=True)
        return [self.encoder.answered(sample, sequence.tokens) for sample, sequence in pairs]

    def _queue(self, samples: list[Sample]) -> None:
        """Submit those that are new, and drop all others."""
        wanted = {key_of(sample): sample for sample in samples}
        for key in self.answers.keys() - wanted.keys():
            self.engine.abort(self.answers.pop(key).sequence)
        for key, sample in wanted.items():
            if key not in self.answers:
                self.answers[key] = Answer(sample, self.engine.submit(self.encoder.request(sample)))

    def _store_trace(self, answer: Answer) -> None:
        if traces := answer.sequence.traces:
            answered = self.encoder.answered(answer.sample, answer.sequence.tokens)
            if self.features.admit(answered):
                self.features.put(answered, Trace.join(traces))
            traces.clear()


@dataclass
class TargetAnswerer:
    encoder: Encoder
    features: Features
    batch_size: int
    regeneration: Regeneration | None = None  # if one has started on upcoming samples

    @property
    def chunks_ahead(self) -> int:
        """Only a flat cache can mix lengths at no cost."""
        return CHUNKS_AHEAD if self.encoder.max_new_tokens and self.features.target.is_flat else 0

    def cost(self, tokens: float) -> Cost:
        if not self.encoder.max_new_tokens and not self.features.cached:
            return Cost()
        target = self.features.target
        alone = plain_pass_seconds(target, 1)
        batched = plain_pass_seconds(target, self.batch_size)
        each = alone + tokens * ATTENTION_COST * batched / self.batch_size
        return Cost(self.encoder.max_new_tokens * alone, each / ranks.count())

    def check_room(self, tokens: int) -> None:
        self.features.check_room(tokens)

    def complete(
        self, samples: list[Sample], report: Report, upcoming: Iterable[Sample] = ()
    ) -> list[Sample]:
        with self.features.target.with_dummy_forwards():
            if self.encoder.max_new_tokens:
                if self.regeneration is None or not self.chunks_ahead:
                    self.regeneration = Regeneration(self.encoder, self.features, self.batch_size)
                return self.regeneration.answer(samples, upcoming, report)
            for done, sample in enumerate(samples):
                report(done)
                self.features.fill(sample)
            return samples

    def close(self) -> None:
        """Training follows in this process, and needs the memory."""
        if self.regeneration is not None:
            self.regeneration.engine.close()
            self.regeneration = None
            torch.cuda.empty_cache()


def key_of(sample: Sample) -> bytes:
    return sample.ids.numpy().tobytes()


def share_of_last_step(sequence: Sequence) -> float:
    """Of the work for a whole answer that runs to its limit."""
    prompt = len(sequence.request.prompt)
    work = 1
    if len(sequence.tokens) == 1:
        work += prompt
    if sequence.finished:
        work += sequence.remaining_tokens  # counted in the total, and no longer needed
    return work / (prompt + sequence.request.max_new_tokens)
