"""An answer's text to content, reasoning and tool calls, by transformers' response parser.

The parser raises on a call that it cannot read, and takes one that was cut off for a whole one.
So it runs twice. As the answer streams, it only finds where each call begins and ends. A call
that has ended is then read alone, and if that fails its text becomes content.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from blockdraft.sources.content import REASONING_KEYS
from blockdraft.target.chat import Chat

CALLS = "tool_calls"
PROMPT_TAIL = 64  # tokens, which hold what the chat template has written of the answer
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class Text(NamedTuple):
    field: Literal["content", "reasoning_content"]
    text: str


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


Part = Text | Call


@dataclass(frozen=True)
class AnswerFormat:
    tokenizer: Any
    template: dict[str, Any]  # a response template

    @classmethod
    def of(cls, chat: Chat, config: Any) -> "AnswerFormat | None":
        """The tokenizer's own, or the one that transformers knows for the model's family."""
        from transformers.cli.serving.utils import get_response_template  # slow to import

        # Earlier releases take the model, and later ones its config.
        model = SimpleNamespace(config=config, model_type=config.model_type)
        template = get_response_template(chat.tokenizer, model)
        if template is None or chat.is_raw or not chat.tokenizer.is_fast:
            return None
        return cls(chat.tokenizer, template)

    @cached_property
    def loaded(self) -> Any:
        return load_response_template(self.template)

    @property
    def has_calls(self) -> bool:
        return CALLS in self.loaded.fields and self.loaded.fields[CALLS].open_re is not None

    @cached_property
    def text_outline(self) -> "Outline":
        """For a request without tools, where whatever looks like a call is content."""
        return self._outline(self._text_fields(), {})

    @cached_property
    def call_outline(self) -> "Outline":
        own = self.template["fields"][CALLS]
        unread = {
            **{key: own[key] for key in ("close", "close_pattern") if key in own},
            "open_pattern": f"(?P<opening>{self.loaded.fields[CALLS].open_re.pattern})",
            "content_args": {"strip": False},
            "transform": {"opening": "{opening}", "body": "{content}"},
        }
        return self._outline(self._text_fields() | {CALLS: unread}, own)

    def begun(self, prompt: list[int]) -> str:
        """The end of a prompt, if the answer's header is in it. It may open the reasoning."""
        tail = self.tokenizer.decode(prompt[-PROMPT_TAIL:], clean_up_tokenization_spaces=False)
        return tail if self.loaded.start_anchor_re.search(tail) else ""

    def read_calls(self, text: str, tools: list[Any] | None) -> list[Call]:
        """Empty if the text holds none that can be read."""
        template = self.template | {"fields": {CALLS: self.template["fields"][CALLS]}}
        try:
            found = parse_response(text, template, prefix="", tools=tools)[CALLS]
            return [call_of(each["function"]) for each in flattened(found)]
        except UNREADABLE:
            return []

    def _text_fields(self) -> dict[str, Any]:
        borders = ("open", "open_pattern", "close", "close_pattern")
        return {
            name: {key: field[key] for key in borders if key in field} | {"transform": "{content}"}
            for name, field in self.template["fields"].items()
            if name in ("content", *REASONING_KEYS)
        }

    def _outline(self, fields: dict[str, Any], call_field: dict[str, Any]) -> "Outline":
        fields = {"content": {}} | fields
        spelled = json.dumps([fields, call_field], ensure_ascii=False).replace("\\", "")
        markers = {
            token: added.content
            for token, added in self.tokenizer.added_tokens_decoder.items()
            if added.special and added.content in spelled
        }
        return Outline(load_response_template(self.template | {"fields": fields}), markers)


class Outline(NamedTuple):
    """A response template that finds an answer's regions, and reads none of them."""

    template: Any
    markers: dict[int, str]  # the special tokens that it looks for, which plain text leaves out


def flattened(value: Any) -> list[Any]:
    """A region holds one call in some formats, and a list of them in others."""
    if isinstance(value, list):
        return [call for item in value for call in flattened(item)]
    return [value]


def call_of(function: dict[str, Any]) -> Call:
    name = function["name"]
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    has_other_keys = "arguments" not in function and len(function) > 1
    if not (name and isinstance(name, str) and isinstance(arguments, dict)) or has_other_keys:
        raise ValueError("it is no name with arguments")
    return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


class AnswerParser:
    """Of one answer. The parts do not depend on how its text is cut into pieces."""

    def __init__(self, known: AnswerFormat, prompt: list[int], tools: list[Any] | None) -> None:
        self.known = known
        self.tools = tools
        outline = known.call_outline if tools else known.text_outline
        self.markers = outline.markers
        self.parser = ResponseParser(outline.template, prefix=known.begun(prompt))
        self.field: str | None = None  # the open region's
        self.is_at_border = False  # where newlines belong to the format, and not to the text
        self.held_newlines = ""  # which may turn out to end the reasoning
        self.has_ended_itself = False
        self.unread = ""  # the text since the last call
        self._parts(self.parser.initial_events)

    def feed(self, text: str) -> list[Part]:
        self.unread += text
        return self._parts(self.parser.feed(text))

    def finish(self, end_token: int | None) -> list[Part]:
        """`end_token` is None where a limit or a stop string has cut the answer."""
        self.has_ended_itself = end_token is not None
        parts = []
        if self.field == CALLS and end_token in self.markers:
            closing = self.known.loaded.fields[CALLS].close_re
            if closing is not None and closing.fullmatch(self.markers[end_token]):  # as in gpt-oss
                parts = self.feed(self.markers[end_token])
        return parts + self._parts(self.parser.finalize()[1])

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            field = event["field"]
            if event["type"] == "region_chunk":
                parts += self._text(field, event["text"])
                continue
            is_closing = event["type"] == "region_close"
            self.field = None if is_closing else field
            if field != "content":
                self.is_at_border = True
                self.held_newlines = ""
            if field == CALLS and is_closing:
                parts += self._calls(event["value"]["opening"] + event["value"]["body"])
        return parts

    def _text(self, field: str, text: str) -> list[Part]:
        if self.is_at_border:
            text = text.lstrip("\n")
        if field == CALLS or not text:
            return []
        self.is_at_border = False
        if field == "content":
            return [Text("content", text)]
        text = self.held_newlines + text
        shown = text.rstrip("\n")
        self.held_newlines = text[len(shown) :]
        return [Text("reasoning_content", shown)] if shown else []

    def _calls(self, begun: str) -> list[Part]:
        self.unread = self.unread.partition(begun)[2]
        closing = self.known.loaded.fields[CALLS].close_re
        closed = closing and closing.match(self.unread)
        text = begun + closed[0] if closed else begun
        is_whole = self.has_ended_itself if closing is None else bool(closed)
        if is_whole and (calls := self.known.read_calls(text, self.tools)):
            return list(calls)
        self.is_at_border = False
        return [Text("content", text)]
