"""Examples to samples, with the target's own answers or the logged ones."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch

from blockdraft.config import Sampling
from blockdraft.data.example import Example
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.files import digest
from blockdraft.inference.loop import Answer, Decoder, Request, pass_seconds
from blockdraft.inference.rules import rule_for
from blockdraft.model.chat import Chat, Refused
from blockdraft.model.trace import Trace

ATTENTION_COST = 1.1  # a pass over real contexts, against one over none


def encode_prompt(example: Example, chat: Chat, max_length: int) -> Sample:
    ids = chat.prompt_ids(example.history, example.conversation.tools)
    if len(ids) >= max_length:
        raise Refused(f"its prompt leaves no room within --max-length {max_length}")
    return Sample(torch.tensor(ids), len(ids))


def encode_logged(
    example: Example, chat: Chat, max_length: int, stop_ids: Collection[int]
) -> Sample:
    """The prompt, then the logged answer if there is one."""
    sample = encode_prompt(example, chat, max_length)
    if example.answer is None:
        return sample
    answer = chat.answer_ids(example.history, example.conversation.tools, example.answer, stop_ids)
    if example.cut and answer and answer[-1] in stop_ids:
        answer.pop()
    if not answer:
        raise Refused("its answer is empty")
    ids = torch.tensor(sample.prompt + answer)
    return Sample(ids[:max_length], sample.start, cut=example.cut or len(ids) > max_length)


@dataclass(frozen=True)
class Answerer:
    """Makes samples, and fills the feature cache on the way."""

    chat: Chat
    features: Features
    sampling: Sampling | None  # None keeps logged answers
    max_new_tokens: int
    max_length: int
    batch_size: int

    def encode(self, example: Example, held_out: bool = False) -> Sample:
        if self.sampling:
            sample = encode_prompt(example, self.chat, self.max_length)
        else:
            stop_ids = self.features.target.stop_ids
            sample = encode_logged(example, self.chat, self.max_length, stop_ids)
        return replace(sample, held_out=held_out)

    def room(self, sample: Sample) -> int:
        """The most tokens that `complete` adds to a sample."""
        return min(self.max_new_tokens, self.max_length - sample.start) if self.sampling else 0

    def cost(self, tokens: float) -> tuple[float, float]:
        """Estimated seconds for a shard as such, and for each sample of this length in it."""
        if not self.sampling and not self.features.cached:
            return 0.0, 0.0
        target = self.features.target
        alone, batched = pass_seconds(target, 1), pass_seconds(target, self.batch_size)
        each = alone + tokens * ATTENTION_COST * batched / self.batch_size
        return self.max_new_tokens * alone if self.sampling else 0.0, each

    def complete(self, samples: list[Sample], report: Callable[[float], None]) -> list[Sample]:
        """Answer encoded prompts. `report` hears how many answers' worth of work is done."""
        if self.sampling:
            return self._regenerate(samples, self.sampling, report)
        for done, sample in enumerate(samples):
            report(done)
            if not sample.held_out:
                self.features.fill(sample)
        return samples

    def _regenerate(
        self, samples: list[Sample], sampling: Sampling, report: Callable[[float], None]
    ) -> list[Sample]:
        # Rows of like length waste less attention on padding.
        samples = sorted(samples, key=lambda sample: sample.start)
        requests = [
            Request(s.prompt, self.room(s), int(digest(sampling.seed or 0, s.prompt)[:15], 16))
            for s in samples
        ]
        work = 0.0

        def on_token(answer: Answer) -> None:
            nonlocal work
            prompt = len(answer.request.prompt)
            tokens = 1 + prompt * (len(answer.tokens) == 1) + answer.room * answer.ended
            work += tokens / (prompt + answer.request.max_new_tokens)
            report(work)

        features = self.features
        record = features.taps if features.cached and features.room else ()
        decoder = Decoder(features.target, rule_for(sampling), record=record, on_tokens=on_token)
        for answer in decoder.decode(requests, self.batch_size):
            ids = torch.tensor(answer.request.prompt + answer.tokens)
            sample = replace(samples[answer.index], ids=ids, cut=not answer.ended)
            if record and not sample.held_out and features.has_room(sample):
                features.put(sample, Trace.join(answer.traces))
            samples[answer.index] = sample
        return samples
