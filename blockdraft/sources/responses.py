"""A server's logged response, whole or streamed, to the answer in it."""

import re
from typing import Any, NamedTuple

from blockdraft.sources.messages import (
    REASONING_KEYS,
    Fields,
    fields_of,
    has_any,
    message_of,
    messages_of,
    normalize_name,
    text_of,
)
from blockdraft.sources.text_files import parse_if_json
from blockdraft.target.chat import Message, Refused

FAILED = "the request failed"
STATUS_KEYS = ("status_code", "status", "http_status")
FAILED_STATUSES = ("error", "failed", "failure", "cancelled", "canceled", "timeout")
HTTP_ERROR = re.compile(r"[45]\d\d\b")
NO_ERROR = ("none", "null", "nan", "false", "0", "-", "{}")  # as tables and typed logs spell it
SERVER_SENT_EVENTS = re.compile(r"\s*+((:|event:|id:).*\n\s*+)*+data: ?\{")
CUT_SHORT = ("length", "content_filter")  # finish reasons


class LoggedAnswer(NamedTuple):
    message: Message
    cut: bool = False  # the server stopped it before the model did


def is_error(value: Any) -> bool:
    if isinstance(value, dict):
        return any(is_error(each) for each in value.values())
    return bool(value) and normalize_name(value) not in NO_ERROR


def check_succeeded(fields: Fields) -> None:
    for key in STATUS_KEYS:
        status = normalize_name(fields.get(key, ""))
        if status in FAILED_STATUSES or HTTP_ERROR.match(status):
            raise Refused(FAILED)
    if is_error(fields.get("error")):
        raise Refused(FAILED)


def is_response(value: Any) -> bool:
    """Whether this came from a server, as against an answer that happens to be JSON."""
    if not isinstance(value, dict):
        return stream_chunks(value) is not None
    fields = fields_of(value)
    choices = fields.get("choices")
    if isinstance(choices, list) and all(isinstance(choice, dict) for choice in choices):
        return True
    error = fields.get("error")
    if isinstance(error, dict) and has_any(fields_of(error), "code", "message"):
        return True
    if fields.get("object") in ("response", "error"):
        return True
    return "status_code" in fields and "body" in fields


def first_object(value: Any) -> Fields:
    """The fields of a list's first item. Empty for anything but a list of objects."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return fields_of(value[0])
    return {}


def objects_in(value: Any) -> list[Fields]:
    return [fields_of(item) for item in value] if isinstance(value, list) else []


def stream_chunks(response: Any) -> list[Any] | None:
    """The chunks of a stream that was logged as a list, or as the text of its events."""
    if isinstance(response, str) and SERVER_SENT_EVENTS.match(response):
        lines = response.split("\n")
        payloads = [parse_if_json(line.strip().removeprefix("data:")) for line in lines]
        response = [payload for payload in payloads if isinstance(payload, dict)]
    return response if has_any(first_object(response), "choices", "error") else None


def add_call_delta(calls: dict[str, Fields], delta: Fields) -> None:
    """A streamed tool call arrives in pieces that share an index."""
    index = str(delta.get("index"))
    if index not in calls:
        calls[index] = {"id": delta.get("id"), "type": "function", "function": {}}
    function = calls[index]["function"]
    for key, text in fields_of(delta.get("function", {})).items():
        function[key] = function.get(key, "") + text_of(text)


def join_chunks(chunks: list[Any]) -> Fields:
    """A stream's first choice, as a response that was not streamed would hold it."""
    texts: dict[str, list[str]] = {key: [] for key in ("content", *REASONING_KEYS)}
    calls: dict[str, Fields] = {}
    finish_reason = "length"  # a stream that never gives one was cut short
    for chunk in objects_in(chunks):
        check_succeeded(chunk)
        for choice in objects_in(chunk.get("choices")):
            if choice.get("index"):  # a further sample of a request with n > 1
                continue
            delta = fields_of(choice.get("delta", {"content": choice.get("text")}))
            finish_reason = choice.get("finish_reason", finish_reason)
            for key, pieces in texts.items():
                pieces.append(text_of(delta.get(key, "")))
            for call_delta in objects_in(delta.get("tool_calls")):
                add_call_delta(calls, call_delta)
    message: Fields = {key: "".join(pieces) for key, pieces in texts.items()}
    message["tool_calls"] = list(calls.values())
    return {"message": message, "finish_reason": finish_reason}


def logged_answer(response: Any) -> LoggedAnswer:
    """The answer in a response, a stream, a list of messages or plain text."""
    if isinstance(response, dict):
        return answer_in_object(fields_of(response))
    if chunks := stream_chunks(response):
        return answer_in_choice(join_chunks(chunks))
    if has_any(first_object(response), "role", "from"):
        return LoggedAnswer(message_of(response[0]))
    return LoggedAnswer(message_of({"role": "assistant", "content": response}))


def answer_in_object(fields: Fields) -> LoggedAnswer:
    check_succeeded(fields)
    if "body" in fields:  # of a batch, or of an HTTP log
        return logged_answer(parse_if_json(fields["body"]))
    if choices := objects_in(fields.get("choices")):
        return answer_in_choice(choices[0])
    output = fields.get("output")  # of the Responses API
    if isinstance(output, list) and output:
        return LoggedAnswer(messages_of(output)[0], cut=fields.get("status") == "incomplete")
    if isinstance(fields.get("message"), dict):
        return answer_in_choice(fields)
    if has_any(fields, "content", "tool_calls", "value"):
        return answer_in_choice({"message": fields})
    raise Refused("its response holds no answer")


def answer_in_choice(choice: Fields) -> LoggedAnswer:
    finish_reason = normalize_name(choice.get("finish_reason"))
    if finish_reason in ("error", "abort"):
        raise Refused(FAILED)
    message = fields_of(choice.get("message", {"content": choice.get("text")}))
    message["role"] = "assistant"
    return LoggedAnswer(message_of(message), cut=finish_reason in CUT_SHORT)
