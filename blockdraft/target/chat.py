"""Text to token ids, exactly as a server would make them."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from blockdraft.errors import InputError, first_line
from blockdraft.target.infilling import infill_format

Message = dict[str, Any]

RAW = "none"
MARKER = "\x00answer\x00"
CHARACTERS_PER_TOKEN = 64  # far above any real text's mean, so longer text needs no tokenizing


def read_template(option: str | None) -> str | None:
    """The text that --chat-template names."""
    if option is None:
        return None
    if option.lower() == RAW:
        return RAW
    if "{{" in option or "{%" in option:
        return option
    try:
        return Path(option).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot read --chat-template {option}. Name a UTF-8 Jinja file, or {RAW}."
        ) from error


class Refused(InputError):
    """One conversation cannot be used. Others may."""


class TooLong(Refused):
    """A prompt leaves no room for an answer."""


def for_template(message: Message, knows_developer: bool) -> Message:
    """Templates differ in their names for reasoning, and few know the developer role."""
    if reasoning := message.get("reasoning_content"):
        message = {"reasoning": reasoning, "thinking": reasoning, **message}
    if message["role"] == "developer" and not knows_developer:
        return message | {"role": "system"}
    return message


def with_text_arguments(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text."""

    def as_text(call: Any) -> Any:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": [as_text(call) for call in calls]} if calls else message


@dataclass(frozen=True)
class Chat:
    tokenizer: Any
    template: str | None = None  # None is the tokenizer's own
    variables: dict[str, Any] | None = None
    suffix: str | None = None  # raw prompts ask to fill the gap before this text

    @property
    def is_raw(self) -> bool:
        return self.template == RAW or not (self.template or self.tokenizer.chat_template)

    @property
    def can_infill(self) -> bool:
        """Whether the tokenizer has tokens for fill-in-the-middle."""
        return infill_format(self.tokenizer) is not None

    def for_request(self, variables: dict[str, Any] | None) -> "Chat":
        """A request's own variables override ours, as they do a server's."""
        if not variables:
            return self
        return replace(self, variables=(self.variables or {}) | variables)

    def for_completion(self, suffix: str | None) -> "Chat":
        """The completions API takes raw text."""
        return replace(self, template=RAW, suffix=suffix)

    def prompt_ids(
        self, messages: list[Message], tools: list[Any] | None = None, limit: float = math.inf
    ) -> list[int]:
        """The ids that a server would see before it answers. Text far over `limit` is refused."""
        if self.is_raw:
            text = self._raw_prompt(messages)
        else:
            text = self._render(messages, tools, generate=True)
        if len(text) > CHARACTERS_PER_TOKEN * limit:
            raise TooLong(f"shorten its {len(text):,} characters to under {limit:,} tokens")
        ids = self.encode(text, special=self.is_raw)
        if not ids:
            raise Refused("the prompt is empty")
        return ids

    def answer_ids(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        answer: Message,
        stop_ids: Collection[int],
    ) -> list[int]:
        """The ids that the target generated for a logged answer, up to its end token."""
        if self.is_raw:
            ids = self.encode(answer["content"])
            if self.tokenizer.eos_token_id in stop_ids:
                ids.append(self.tokenizer.eos_token_id)
            return ids
        rendered = self._render([*messages, answer], tools)
        if "tool_calls" in answer:
            silent = {key: value for key, value in answer.items() if key != "tool_calls"}
            if rendered == self._render([*messages, silent], tools):
                raise Refused("the chat template leaves out its tool calls")
        # What a template puts before any answer, such as an empty thinking block, is filler.
        marked = self._render([*messages, {"role": "assistant", "content": MARKER}], tools)
        filler, found, closing = marked.partition(MARKER)
        starts = [filler, self._render(messages, tools, generate=True)]
        if found:  # some templates move the system turn or the tools once an answer follows
            starts.append(commonprefix([rendered, filler]))  # noqa: RUF071, as these are no paths
        for start in starts:
            if rendered.startswith(start):
                text = rendered.removeprefix(start)
                ids = self.encode(text)
                end = next((i for i, token in enumerate(ids) if token in stop_ids), None)
                if end is None:
                    return self.encode(text.removesuffix(closing))
                return ids[: end + 1]
        raise Refused("the chat template does not put the answer after its prompt")

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(
            ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def encode(self, text: str, special: bool = False) -> list[int]:
        # JSON can hold half of a surrogate pair, which a tokenizer cannot.
        text = text.encode(errors="replace").decode()
        return self.tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    def _raw_prompt(self, messages: list[Message]) -> str:
        text = "\n\n".join(message["content"] for message in messages)
        if self.suffix is None:
            return text
        if infill := infill_format(self.tokenizer):
            return infill.prompt(text, self.suffix)
        if self.suffix:
            raise Refused("it has a suffix, and the target has no tokens for fill-in-the-middle")
        return text

    def _render(
        self, messages: list[Message], tools: list[Any] | None, generate: bool = False
    ) -> str:
        knows_developer = "developer" in str(self.template or self.tokenizer.chat_template)
        messages = [for_template(message, knows_developer) for message in messages]
        render = partial(
            self.tokenizer.apply_chat_template,
            tools=tools,
            chat_template=self.template,
            add_generation_prompt=generate,
            tokenize=False,
        )
        variables = self.variables or {}
        if taken := sorted(set(variables) & set(render.keywords)):
            raise Refused(f"the chat template refuses it ({taken[0]} is not a variable)")
        try:
            try:
                return render(messages, **variables)
            except TypeError:  # older templates join a call's arguments as text
                return render([with_text_arguments(each) for each in messages], **variables)
        except TemplateSyntaxError as error:
            raise InputError(
                f"Line {error.lineno} of the chat template is broken: {first_line(error)}. "
                "Fix it, or name another with --chat-template."
            ) from error
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise Refused(f"the chat template refuses it ({first_line(error)})") from error
