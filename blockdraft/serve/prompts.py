"""A request's body to the engine's requests. A prompt gets the ids that it would in training."""

import inspect
import secrets
from dataclasses import dataclass, replace
from functools import cached_property
from http import HTTPStatus
from typing import Any

from blockdraft.config import Sampling
from blockdraft.inference.sequence import Request
from blockdraft.inference.text import Stops
from blockdraft.serve.errors import ApiError
from blockdraft.serve.parameters import (
    ChatParameters,
    CompletionParameters,
    Parameters,
    read_fields,
)
from blockdraft.serve.parsing import AnswerFormat
from blockdraft.sources.messages import messages_of
from blockdraft.sources.request_options import (
    THINKING_SWITCHES,
    offered_tools,
    template_variables,
)
from blockdraft.target.chat import CHARACTERS_PER_TOKEN, Chat, Message, Refused, TooLong

COMPLETION_TOKENS = 16  # OpenAI's default for the completions API
LEAST_TOP_P = 1e-9  # keeps only the likeliest token, as a top_p of 0 means to


@dataclass(frozen=True)
class ServedStops(Stops):
    """Text has no special tokens, so a stop string that spells one is sought by its id."""

    special_ids: frozenset[int]

    def __call__(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.special_ids or super().__call__(tokens)


@dataclass(frozen=True)
class Prepared:
    """One HTTP request, with one request of the engine for each choice."""

    parameters: Parameters
    requests: list[Request]
    stops: ServedStops
    tools: list[Any] | None = None
    has_one_call: bool = False  # a reply ends with its first tool call

    @property
    def is_chat(self) -> bool:
        return isinstance(self.parameters, ChatParameters)


@dataclass(frozen=True)
class ServedModel:
    name: str
    chat: Chat
    answer_format: AnswerFormat | None
    stop_ids: frozenset[int]
    vocab_size: int
    max_length: int
    max_new_tokens: int | None  # of a chat request that sets no limit
    max_choices: int

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"This server has only the model {self.name}. Name that."
            raise ApiError(message, "model", "model_not_found", HTTPStatus.NOT_FOUND)

    def prepare_chat(self, body: bytes) -> Prepared:
        fields = read_fields(body, self.max_length)
        asked = ChatParameters.of(fields)
        self.check_name(asked.model)
        self._check_choices(asked.n)
        self._check_variables(asked)
        chat = self.chat.for_request(template_variables(fields))
        try:
            tools = offered_tools(fields)
            messages = messages_of(fields["messages"])
        except Refused as error:
            raise ApiError(f"Cannot read the messages: {error}.", "messages") from None
        if tools:
            self._check_tools(chat)
        prompt = self._encode(chat, messages, tools, "messages")
        limit = asked.either("max_tokens", "max_completion_tokens")
        prepared = self._prepared(asked, [prompt], limit, self.max_new_tokens or self.max_length)
        return replace(prepared, tools=tools, has_one_call=not asked.parallel_tool_calls)

    def prepare_completion(self, body: bytes) -> Prepared:
        asked = CompletionParameters.of(read_fields(body, self.max_length))
        self.check_name(asked.model)
        self._check_choices(asked.n * len(asked.prompt))
        if asked.suffix and not self.chat.can_infill:
            raise unsupported("suffix", "The model has no tokens for fill-in-the-middle")
        prompts = [self._completion_ids(prompt, asked.suffix or None) for prompt in asked.prompt]
        return self._prepared(asked, prompts, asked.max_tokens, COMPLETION_TOKENS)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        added = self.chat.tokenizer.added_tokens_decoder
        return {token.content: number for number, token in added.items() if token.special}

    def _check_choices(self, count: int) -> None:
        if count > self.max_choices:
            raise ApiError(f"A request may ask for {self.max_choices} answers, not {count}.", "n")

    def _check_variables(self, asked: ChatParameters) -> None:
        # These would reach transformers as options, and never the template.
        options = inspect.signature(type(self.chat.tokenizer).apply_chat_template).parameters
        for name in asked.chat_template_kwargs:
            if name == "messages" or (name in options and name != "documents"):
                message = f"{name} is no variable of a chat template. Remove it."
                raise ApiError(message, "chat_template_kwargs")
        if asked.reasoning_effort not in (None, "none"):
            template = "" if self.chat.is_raw else self.chat.jinja.text
            if not any(name in template for name in ("reasoning_effort", *THINKING_SWITCHES)):
                raise unsupported("reasoning_effort", "The chat template has no switch to reason")

    def _check_tools(self, chat: Chat) -> None:
        if self.answer_format is None or not self.answer_format.has_calls:
            raise unsupported("tools", "No format of tool calls is known for this model")
        if chat.jinja.drops_tools():
            raise unsupported("tools", "The chat template shows the model no tools")

    def _completion_ids(self, prompt: Any, suffix: str | None) -> list[int]:
        if isinstance(prompt, str):
            messages = [{"role": "user", "content": prompt}]
            return self._encode(self.chat.for_completion(suffix), messages, None, "prompt")
        if isinstance(prompt, list) and len(prompt) >= self.max_length:
            raise self._too_long("prompt")
        if not (prompt and isinstance(prompt, list) and all(map(self._is_token, prompt))):
            message = f"A prompt must be text, or a list of token ids below {self.vocab_size}."
            raise ApiError(message, "prompt")
        if suffix:
            raise unsupported("suffix", "A prompt of token ids takes no suffix")
        return prompt

    def _is_token(self, value: Any) -> bool:
        return type(value) is int and 0 <= value < self.vocab_size

    def _encode(
        self, chat: Chat, messages: list[Message], tools: list[Any] | None, param: str
    ) -> list[int]:
        try:
            ids = chat.prompt_ids(messages, tools, self.max_length)
        except TooLong:
            raise self._too_long(param) from None
        except Refused as error:
            raise ApiError(f"Cannot answer the request: {error}.", param) from None
        return self._checked(ids, param)

    def _checked(self, ids: list[int], param: str) -> list[int]:
        if len(ids) >= self.max_length:
            raise self._too_long(param)
        if max(ids, default=0) >= self.vocab_size:
            raise ApiError(f"{param} holds a token that only the tokenizer knows.", param)
        return ids

    def _prediction(self, asked: Parameters) -> list[int] | None:
        if asked.prediction is None:
            return None
        text = asked.prediction.text
        if len(text) > CHARACTERS_PER_TOKEN * self.max_length:
            raise self._too_long("prediction")
        return self._checked(self.chat.encode(text), "prediction") or None

    def _prepared(
        self, asked: Parameters, prompts: list[list[int]], limit: int | None, default_limit: int
    ) -> Prepared:
        longest = max(map(len, prompts))
        if limit is not None and longest + limit > self.max_length:
            param = "max_tokens" if asked.max_tokens else "max_completion_tokens"
            fix = f"The prompt has {longest}, so set {param} to at most {self.max_length - longest}"
            raise self._too_long(param, fix)
        special_ids = [self._special_ids[each] for each in asked.stop if each in self._special_ids]
        stops = ServedStops(self.chat, asked.stop, frozenset(special_ids))
        prediction = self._prediction(asked)
        salt = asked.cache_salt if asked.cache_prompt else secrets.token_hex(16)
        requests = []
        for prompt in prompts:
            tokens = min(limit or default_limit, self.max_length - len(prompt))
            for sampling in samplings(asked):
                requests.append(
                    Request(prompt, tokens, sampling, stops, prediction=prediction, cache_salt=salt)
                )
        return Prepared(asked, requests, stops)

    def _too_long(self, param: str, fix: str | None = None) -> ApiError:
        # Clients know this error by its code, or by OpenAI's first words.
        limit = f"This model's maximum context length is {self.max_length} tokens"
        return ApiError(
            f"{limit}. {fix or f'Shorten the {param}'}.", param, "context_length_exceeded"
        )


def samplings(asked: Parameters) -> list[Sampling]:
    """One for each of a prompt's `n` choices, whose seeds count up."""
    shared = Sampling(
        temperature=asked.temperature,
        top_p=max(asked.top_p, LEAST_TOP_P),
        top_k=max(asked.top_k, 0),
        min_p=asked.min_p,
        repetition_penalty=asked.either("repetition_penalty", "repeat_penalty") or 1.0,
    )
    first = secrets.randbits(63) if asked.seed is None else asked.seed
    return [replace(shared, seed=(first + choice) % 2**63) for choice in range(asked.n)]


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(f"{reason}. Remove {param}.", param, "unsupported_parameter")
