"""A chat template: messages in the form that it takes, and what it leaves out of a prompt.

A template is a program, so what it does with a system turn or a tool call is found by rendering
a small conversation with it, once.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError, TemplateSyntaxError

from blockdraft.errors import InputError, first_line

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
TEMPLATE_FAULTS = (
    TemplateError,
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
PROBE = "probe7f3a"  # nine letters and digits, which nothing escapes
MOST_PROBES = 1000  # that are remembered
QUESTION = {"role": "user", "content": "Hello"}
REPLY = {"role": "assistant", "content": "Hi"}
PARAMETERS = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "A word"}},
    "required": ["word"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": f"{PROBE}tool", "description": "Look up", "parameters": PARAMETERS},
    }
]


class Refused(InputError):
    """One conversation cannot be used. Others may."""


def with_reasoning_aliases(message: Message) -> Message:
    """Templates differ in their names for reasoning."""
    if reasoning := message.get("reasoning_content"):
        return {"reasoning": reasoning, "thinking": reasoning, **message}
    return message


def with_text_arguments(message: Message) -> Message:
    """The message with the arguments of its tool calls as JSON text."""

    def as_text(call: Any) -> Any:
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": [as_text(call) for call in calls]} if calls else message


def with_one_system_turn(messages: list[Message]) -> list[Message]:
    """All system turns as one at the start, as SGLang's Responses API joins them."""
    texts = [each["content"] for each in messages if each["role"] in SYSTEM_ROLES]
    others = [each for each in messages if each["role"] not in SYSTEM_ROLES]
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def calling(count: int, text: str = "") -> Message:
    """A turn of `count` tool calls, each with its own word as its name and as its argument."""
    calls = []
    for number in range(count):
        word = f"{PROBE}call{number}"
        function = {"name": word, "arguments": {"word": word}}
        calls.append({"id": f"{number:09d}", "type": "function", "function": function})
    return {"role": "assistant", "content": text, "tool_calls": calls}


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    source: str | None  # None is the tokenizer's own
    variables: dict[str, Any]
    probed: dict[str, str | None]  # renderings of probes, which outlive this object

    @cached_property
    def text(self) -> str:
        return str(self.source or self.tokenizer.chat_template)

    def render(
        self, messages: list[Message], tools: list[Any] | None, generate: bool = False
    ) -> str:
        """With `generate`, it ends in the header of an answer."""
        return self._apply(self._placed(messages), tools, generate)

    def drops_system_turn(self) -> bool:
        return self._drops(PROBE, [{"role": "system", "content": PROBE}, QUESTION])

    def drops_tools(self) -> bool:
        return self._drops(f"{PROBE}tool", [QUESTION], TOOLS)

    def drops_calls(self, several: bool) -> bool:
        """From a history. Some templates keep only a turn's first call."""
        count = 2 if several else 1
        return self._drops(f"{PROBE}call{count - 1}", self._tool_round(count), TOOLS)

    def drops_results(self) -> bool:
        return self._drops(f"{PROBE}result", self._tool_round(1), TOOLS)

    def drops_calls_of_answer(self, several: bool, with_text: bool) -> bool:
        count = 2 if several else 1
        answer = calling(count, "Hi" if with_text else "")
        return self._drops(f"{PROBE}call{count - 1}", [QUESTION, answer], TOOLS)

    def puts_text_after_calls(self) -> bool:
        rendered = self._probe([QUESTION, calling(1, f"{PROBE}text")], TOOLS) or ""
        return f"{PROBE}text" in rendered.partition(f"{PROBE}call0")[2]

    def writes_text_as_reasoning(self) -> bool:
        """Before a call, as gpt-oss's does."""
        word = f"{PROBE}text"
        as_text = self._probe([QUESTION, calling(1, word)], TOOLS) or ""
        as_reasoning = self._probe([QUESTION, calling(1) | {"reasoning_content": word}], TOOLS)
        return word in as_text and as_text == as_reasoning

    def between_turns(self, after_call: bool) -> str:
        """What follows a last answer once the next turn is there, up to that turn's text."""
        word = f"{PROBE}call0" if after_call else f"{PROBE}text"
        if after_call:
            messages = self._tool_round(1)
        else:
            next_question = QUESTION | {"content": f"{PROBE}result"}
            messages = [QUESTION, REPLY | {"content": word}, next_question]
        tools = TOOLS if after_call else None
        alone = self._probe(messages[:2], tools) or ""
        followed = (self._probe(messages, tools) or "").partition(f"{PROBE}result")[0]
        closing = alone.rpartition(word)[2]
        # A result's header may repeat the call's name, so the first whole closing counts.
        return followed.partition(word + closing)[2]

    def _tool_round(self, count: int) -> list[Message]:
        turn = calling(count)
        result = {"role": "tool", "name": "lookup", "content": f"{PROBE}result"}
        results = [result | {"tool_call_id": call["id"]} for call in turn["tool_calls"]]
        return [QUESTION, turn, *results]

    def _placed(self, messages: list[Message]) -> list[Message]:
        """With system and developer turns in a role and a place that the template shows."""
        placed = []
        needs_joining = False
        has_begun = False
        for index, message in enumerate(messages):
            role = message["role"]
            if role not in SYSTEM_ROLES:
                has_begun = True
                placed.append(message)
                continue
            if role == "developer" and not self._knows_developer:
                role = "system"
            if index > 0 and not self._shows_later(role, has_begun):
                needs_joining = True
            placed.append(message | {"role": role})
        return with_one_system_turn(placed) if needs_joining else placed

    @cached_property
    def _knows_developer(self) -> bool:
        """Many templates write out any role, though their model has never seen this one."""
        turns = [{"role": "developer", "content": PROBE}, QUESTION]
        return "developer" in self.text and PROBE in (self._probe(turns) or "")

    def _shows_later(self, role: str, has_begun: bool) -> bool:
        first = {"role": "system", "content": f"{PROBE}first"}
        later = {"role": role, "content": f"{PROBE}later"}
        between = [QUESTION, REPLY] if has_begun else []
        rendered = self._probe([first, *between, later, QUESTION]) or ""
        return first["content"] in rendered and later["content"] in rendered

    def _drops(self, word: str, messages: list[Message], tools: list[Any] | None = None) -> bool:
        """A template that raises drops nothing: it says so itself on a real conversation."""
        rendered = self._probe(messages, tools)
        return rendered is not None and word not in rendered

    def _probe(self, messages: list[Message], tools: list[Any] | None = None) -> str | None:
        key = repr((self.source, self.variables, messages, tools is None))
        if key not in self.probed:
            if len(self.probed) >= MOST_PROBES:  # a variable may differ in every request
                self.probed.clear()
            self.probed[key] = None
            with suppress(Refused):
                awaits_answer = messages[-1]["role"] != "assistant"
                self.probed[key] = self._apply(messages, tools, awaits_answer)
        return self.probed[key]

    def _apply(self, messages: list[Message], tools: list[Any] | None, generate: bool) -> str:
        apply = partial(
            self.tokenizer.apply_chat_template,
            tools=tools,
            chat_template=self.source,
            add_generation_prompt=generate,
            tokenize=False,
        )
        if taken := sorted(set(self.variables) & set(apply.keywords)):
            raise Refused(f"the chat template refuses it ({taken[0]} is not a variable)")
        aliased = [with_reasoning_aliases(message) for message in messages]
        try:
            try:
                return apply(aliased, **self.variables)
            except TypeError:  # older templates join a call's arguments as text
                return apply([with_text_arguments(each) for each in aliased], **self.variables)
        except TemplateSyntaxError as error:
            raise InputError(
                f"Line {error.lineno} of the chat template is broken: {first_line(error)}. "
                "Fix it, or name another with --chat-template."
            ) from error
        except TEMPLATE_FAULTS as error:
            raise Refused(f"the chat template refuses it ({first_line(error)})") from error
