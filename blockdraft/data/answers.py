"""Answers from the target in this process, which fill the feature cache on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from blockdraft import ranks
from blockdraft.config import Sampling
from blockdraft.data.encoding import Encoder
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.inference.loop import Decoder, pass_seconds
from blockdraft.inference.rules import rule_for
from blockdraft.target.trace import Trace

Report = Callable[[float], None]  # hears how many answers' worth of work is done

ATTENTION_COST = 1.1  # a pass over real contexts, against one over none


class Answerer(Protocol):
    def cost(self, tokens: float) -> tuple[float, float]:
        """Estimated seconds for a round of shards as such, and for each sample of this length."""

    def check_room(self, tokens: int) -> None:
        """Refuse now what could not be stored for this many tokens."""

    def complete(self, samples: list[Sample], report: Report) -> list[Sample]:
        """The same samples in the same order, each with its answer."""


@dataclass(frozen=True)
class TargetAnswerer:
    encoder: Encoder
    features: Features
    sampling: Sampling
    batch_size: int

    def cost(self, tokens: float) -> tuple[float, float]:
        if not self.encoder.max_new_tokens and not self.features.cached:
            return 0.0, 0.0
        target = self.features.target
        alone, batched = pass_seconds(target, 1), pass_seconds(target, self.batch_size)
        each = alone + tokens * ATTENTION_COST * batched / self.batch_size
        return self.encoder.max_new_tokens * alone, each / ranks.count()

    def check_room(self, tokens: int) -> None:
        self.features.check_room(tokens)

    def complete(self, samples: list[Sample], report: Report) -> list[Sample]:
        with self.features.target.in_step():
            if self.encoder.max_new_tokens:
                return self._regenerate(samples, report)
            for done, sample in enumerate(samples):
                report(done)
                self.features.fill(sample)
            return samples

    def _regenerate(self, samples: list[Sample], report: Report) -> list[Sample]:
        # Rows of like length waste less attention on padding.
        order = sorted(range(len(samples)), key=lambda index: samples[index].start)
        requests = [self.encoder.request(samples[index]) for index in order]
        features, rule, samples = self.features, rule_for(self.sampling), list(samples)
        record, work = features.taps if features.cached and features.room else (), 0.0
        for answer in Decoder(features.target, rule, record=record).updates(
            requests, self.batch_size
        ):
            prompt = len(answer.request.prompt)
            tokens = 1 + prompt * (len(answer.tokens) == 1) + answer.room * answer.ended
            work += tokens / (prompt + answer.request.max_new_tokens)
            report(work)
            if answer.done:
                index = order[answer.index]
                samples[index] = self.encoder.answered(samples[index], answer.tokens)
                if record and features.has_room(samples[index]):
                    features.put(samples[index], Trace.join(answer.traces))
        return samples
