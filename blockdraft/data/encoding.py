"""Examples to token ids, with the logged answer or with room for a new one."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from blockdraft.config import Sampling
from blockdraft.data.lengths import is_far_too_long
from blockdraft.data.loops import LoopStop
from blockdraft.data.shards import Sample
from blockdraft.files import digest
from blockdraft.inference.sequence import Request
from blockdraft.sources.example import Example
from blockdraft.target.chat import CHARACTERS_PER_TOKEN, Chat, Refused, TooLong

SHORTEST_ANSWER = 2  # tokens; no draft guesses the first


def encode_prompt(example: Example, chat: Chat, max_length: int) -> Sample:
    """The history is never shortened, since the target would then answer another request."""
    own = example.conversation
    if not is_far_too_long(example, chat, max_length):
        with suppress(TooLong):
            ids = own.chat_for(chat).prompt_ids(example.history, own.tools, max_length)
            if len(ids) + SHORTEST_ANSWER <= max_length:
                return Sample(torch.tensor(ids), len(ids))
    raise TooLong(f"its prompt leaves no room within --max-length {max_length}")


def encode_logged(
    example: Example, chat: Chat, max_length: int, stop_ids: Collection[int]
) -> Sample:
    """The prompt, then the logged answer if there is one."""
    sample = encode_prompt(example, chat, max_length)
    if example.answer is None:
        return sample
    own = example.conversation
    most = CHARACTERS_PER_TOKEN * max_length  # a longer answer is cut before it is tokenized
    logged = {k: v[:most] if isinstance(v, str) else v for k, v in example.answer.items()}
    answer = own.chat_for(chat).answer_ids(
        example.history, own.tools, logged, stop_ids, example.cut
    )
    if not answer:
        raise Refused("its answer is empty")
    ids = torch.tensor(sample.prompt + answer)
    return Sample(ids[:max_length], sample.start, cut=example.cut or len(ids) > max_length)


@dataclass(frozen=True)
class Encoder:
    chat: Chat
    stop_ids: frozenset[int]
    max_length: int
    max_new_tokens: int  # 0 keeps logged answers
    sampling: Sampling

    def encode(self, example: Example, held_out: bool = False) -> Sample:
        if self.max_new_tokens:
            sample = encode_prompt(example, self.chat, self.max_length)
        else:
            sample = encode_logged(example, self.chat, self.max_length, self.stop_ids)
        return replace(sample, held_out=held_out, source=example.conversation.source)

    def answer_limit(self, sample: Sample) -> int:
        """The most tokens that a new answer may have."""
        return min(self.max_new_tokens, self.max_length - sample.start)

    def request(self, sample: Sample) -> Request:
        """Its seed follows from the prompt, so an answer is the same on any rank, in any batch."""
        prompt = sample.prompt
        seed = int(digest(self.sampling.seed or 0, prompt)[:15], 16)
        sampling = replace(self.sampling, seed=seed)
        return Request(prompt, self.answer_limit(sample), sampling, LoopStop())

    def answered(self, sample: Sample, tokens: list[int]) -> Sample:
        ids = torch.tensor(sample.prompt + tokens)
        return replace(sample, ids=ids, cut=tokens[-1] not in self.stop_ids)
