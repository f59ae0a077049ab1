"""What all tracers share: a model call's input and output, each in any API's spelling."""

import json
import re
from contextlib import suppress
from typing import Any

from blockdraft.sources.fields import (
    Fields,
    first_object,
    has_any,
    normalize_name,
    object_in,
    objects_in,
    parse_if_literal,
)
from blockdraft.sources.shapes import gemini, langchain, openai_responses
from blockdraft.target.chat import Refused

# An agent's or a chain's span repeats the text of the model calls within it.
NO_MODEL_CALL = "it is a step of a trace, and no model call"
NOT_RECORDED = "the log leaves out its text"
ROLES = ("system", "developer", "user", "human", "assistant", "ai", "model", "tool")
UNKNOWN_INPUT = "its input has an unknown shape"
# The start of a list of turns or of a request's body, as JSON or as Python prints it.
REQUEST_AS_TEXT = re.compile(
    r"""\s*+(\[\s*+)*+\{\s*+["']"""
    r"""(role|content|parts|type|lc|model|messages|contents|system|instructions|args)["']\s*:"""
)


def unquoted(value: Any) -> Any:
    """Text that was stored as JSON, and so within quotes."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value)
    return value


def is_turn(fields: Fields) -> bool:
    """Whether this is a message, as against a user's data with a key such as `role`."""
    if "role" in fields:
        return normalize_name(fields["role"]) in ROLES or has_any(fields, "content", "parts")
    if {"from", "value"} <= fields.keys() or "text" in first_object(fields.get("parts")):
        return True
    return langchain.is_message(fields) or openai_responses.is_item(fields)


def turns_in(value: Any) -> list[Any] | None:
    """The list of turns that a value is. LangChain wraps it in a batch of one."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    return value if is_turn(first_object(value)) else None


def request_body(value: Any) -> Fields | None:
    """The body of a request to any API, if that is what a value or its JSON text is."""
    fields = object_in(value)
    fields = object_in(fields.get("kwargs")) or fields  # a traced function's arguments
    if turns := turns_in(fields.get("messages")):
        return fields | {"messages": turns}
    if turns_in(fields.get("input")) or gemini.is_request(fields):
        return fields
    if "input" in fields and has_any(fields, "model", "instructions", "tools"):
        return fields
    return fields if "prompt" in fields and "model" in fields else None


def parse_input(value: Any) -> Any:
    """A traced input that was stored as text. Tracers cut one that is too long."""
    value = parse_if_literal(value)
    if isinstance(value, str) and REQUEST_AS_TEXT.match(value):
        raise Refused("its input is cut short, or is not valid JSON")
    return value


def traced_request(value: Any) -> Fields:
    """A span's input as a request. An application's own object is no prompt, and is refused."""
    value = parse_input(value)
    if not value:
        raise Refused(NOT_RECORDED)
    if isinstance(value, str):
        return {"messages": [{"role": "user", "content": value}]}
    if body := request_body(value):
        return body
    if turns := turns_in(value) or turns_in([value]):
        has_items = any(map(openai_responses.is_item, objects_in(turns)))
        is_typed = any(turn.get("type") == "message" for turn in objects_in(turns))
        return {"input" if has_items or is_typed else "messages": turns}
    raise Refused(UNKNOWN_INPUT)


def settings_in(parameters: Any) -> Fields:
    """The parameters that a tracer keeps beside the input, without any that look like a prompt."""
    settings = object_in(parameters)
    for key in ("messages", "prompt", "input", "text", "contents", "response", "output"):
        settings.pop(key, None)
    return settings
