"""Replies in OpenAI's shapes, whole or as the chunks of a stream."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from blockdraft.serve.choices import Choice
from blockdraft.serve.parsing import Call, Part, Text
from blockdraft.serve.prompts import Prepared, ServedModel
from blockdraft.serve.scheduler import Generation

Json = dict[str, Any]


class Reply:
    def __init__(
        self, model: ServedModel, prepared: Prepared, generations: list[Generation]
    ) -> None:
        self.asked = prepared.parameters
        self.is_chat = prepared.is_chat
        self.choices = [Choice(model, prepared, generation) for generation in generations]
        self.parts: list[list[Part]] = [[] for _ in generations]  # so far, for each choice
        self.has_begun = False
        self.header = {
            "id": ("chatcmpl-" if self.is_chat else "cmpl-") + secrets.token_hex(12),
            "object": self._kind(),
            "created": int(time.time()),
            "model": model.name,
        }

    @property
    def is_finished(self) -> bool:
        return all(choice.finish_reason for choice in self.choices)

    def read(self) -> None:
        """For a reply that is sent whole."""
        for parts, choice in zip(self.parts, self.choices, strict=True):
            parts += choice.read()

    def whole(self) -> Json:
        choices = []
        for index, (parts, choice) in enumerate(zip(self.parts, self.choices, strict=True)):
            own = {"message": message_of(parts)} if self.is_chat else {"text": joined(parts)}
            choices.append(choice_of(index, own, choice.finish_reason))
        return self.header | {"choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """For what has come since the last call."""
        with_usage = self.asked.stream_options.include_usage
        for index in range(len(self.choices)):
            for choice in self._news(index):
                yield self.header | {"choices": [choice]} | ({"usage": None} if with_usage else {})
        self.has_begun = True
        if with_usage and self.is_finished:
            yield self.header | {"choices": [], "usage": self._usage()}

    def _news(self, index: int) -> Iterator[Json]:
        choice = self.choices[index]
        if choice.finish_reason:
            return
        parts = choice.read()
        if not self.is_chat:
            if parts or choice.finish_reason:
                yield choice_of(index, {"text": joined(parts)}, choice.finish_reason)
            return
        if not self.has_begun:
            yield choice_of(index, {"delta": {"role": "assistant", "content": ""}})
        calls = self.parts[index]  # a stream keeps only these, for their count
        for part in parts:
            if isinstance(part, Text):
                yield choice_of(index, {"delta": {part.field: part.text}})
            else:
                call = {"index": len(calls)} | tool_call_of(part)
                calls.append(part)
                yield choice_of(index, {"delta": {"tool_calls": [call]}})
        if choice.finish_reason:
            yield choice_of(index, {"delta": {}}, choice.finish_reason)

    def _kind(self) -> str:
        if not self.is_chat:
            return "text_completion"
        return "chat.completion.chunk" if self.asked.stream else "chat.completion"

    def _usage(self) -> Json:
        firsts = self.choices[:: self.asked.n]  # a prompt counts once, whatever `n`
        prompt_tokens = sum(len(choice.generation.request.prompt) for choice in firsts)
        cached = sum(choice.progress.cached_tokens for choice in firsts)
        tokens = sum(choice.progress.token_count for choice in self.choices)
        accepted = 0
        rejected = 0
        for choice in self.choices:
            predicted = len(choice.generation.request.prediction or ())
            accepted += choice.progress.predicted_tokens
            rejected += max(0, predicted - choice.progress.predicted_tokens)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens,
            "total_tokens": prompt_tokens + tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": rejected,
            },
        }


def choice_of(index: int, own: Json, finish_reason: str | None = None) -> Json:
    return {"index": index, **own, "logprobs": None, "finish_reason": finish_reason}


def joined(parts: list[Part], field: str = "content") -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.field == field)


def tool_call_of(call: Call) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}


def message_of(parts: list[Part]) -> Json:
    message: Json = {"role": "assistant", "content": joined(parts), "refusal": None}
    if reasoning := joined(parts, "reasoning_content"):
        message["reasoning_content"] = reasoning
    if calls := [tool_call_of(part) for part in parts if isinstance(part, Call)]:
        message["content"] = message["content"] or None
        message["tool_calls"] = calls
    return message
