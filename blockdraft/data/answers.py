"""Answers from the target in this process, which fill the feature cache on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from blockdraft import ranks
from blockdraft.data.encoding import Encoder
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.inference.costs import plain_pass_seconds
from blockdraft.inference.engine import Engine
from blockdraft.inference.sequence import Sequence
from blockdraft.target.trace import Trace

Report = Callable[[float], None]  # hears how many answers' worth of work is done

ATTENTION_COST = 1.1  # a pass over real contexts, against one over none


class Cost(NamedTuple):
    """Estimated seconds."""

    per_round: float = 0.0  # a round ends with a few answers that run alone
    per_prompt: float = 0.0


class Answerer(Protocol):
    def cost(self, tokens: float) -> Cost:
        """For samples of this length."""

    def check_room(self, tokens: int) -> None:
        """Refuse now what could not be stored for this many tokens."""

    def complete(self, samples: list[Sample], report: Report) -> list[Sample]:
        """The same samples in the same order, each with its answer."""


@dataclass(frozen=True)
class TargetAnswerer:
    encoder: Encoder
    features: Features
    batch_size: int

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

    def complete(self, samples: list[Sample], report: Report) -> list[Sample]:
        with self.features.target.with_dummy_forwards():
            if self.encoder.max_new_tokens:
                return self._regenerate(samples, report)
            for done, sample in enumerate(samples):
                report(done)
                self.features.fill(sample)
            return samples

    def _regenerate(self, samples: list[Sample], report: Report) -> list[Sample]:
        features = self.features
        taps = features.taps if features.is_filling else ()
        engine = Engine(features.target, max_batch_size=self.batch_size, trace_taps=taps)
        # Rows of like length waste less attention on padding.
        order = sorted(range(len(samples)), key=lambda index: samples[index].start)
        indices = {engine.submit(self.encoder.request(samples[index])): index for index in order}

        answered = list(samples)
        work = 0.0
        for sequence in engine.run():
            work += share_of_last_step(sequence)
            report(work)
            if sequence.finished:
                index = indices.pop(sequence)  # which also frees its traces
                answered[index] = self.encoder.answered(samples[index], sequence.tokens)
                if taps and features.admit(answered[index]):
                    features.put(answered[index], Trace.join(sequence.traces))
        return answered


def share_of_last_step(sequence: Sequence) -> float:
    """Of the work for a whole answer that runs to its limit."""
    prompt = len(sequence.request.prompt)
    work = 1
    if len(sequence.tokens) == 1:
        work += prompt
    if sequence.finished:
        work += sequence.remaining_tokens  # counted in the total, and no longer needed
    return work / (prompt + sequence.request.max_new_tokens)
