"""Examples to token ids, with the logged answer or with room for a new one."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from blockdraft.data.example import Example
from blockdraft.data.shards import Sample
from blockdraft.files import digest
from blockdraft.inference.loop import Request
from blockdraft.model.chat import Chat, Refused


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
class Encoder:
    chat: Chat
    stop_ids: frozenset[int]
    max_length: int
    max_new_tokens: int  # 0 keeps logged answers
    seed: int

    def encode(self, example: Example, held_out: bool = False) -> Sample:
        if self.max_new_tokens:
            sample = encode_prompt(example, self.chat, self.max_length)
        else:
            sample = encode_logged(example, self.chat, self.max_length, self.stop_ids)
        return replace(sample, held_out=held_out)

    def room(self, sample: Sample) -> int:
        """The most tokens that a new answer may have."""
        return min(self.max_new_tokens, self.max_length - sample.start)

    def request(self, sample: Sample) -> Request:
        """Its seed follows from the prompt, so an answer is the same on any rank, in any batch."""
        prompt = sample.prompt
        return Request(prompt, self.room(sample), int(digest(self.seed, prompt)[:15], 16))

    def answered(self, sample: Sample, tokens: list[int]) -> Sample:
        ids = torch.tensor(sample.prompt + tokens)
        return replace(sample, ids=ids, cut=tokens[-1] not in self.stop_ids)
