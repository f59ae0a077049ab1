"""A server's logged response, whole or streamed, to the answer in it."""

import re
from typing import Any

from blockdraft.sources.messages import (
    REASONING,
    Fields,
    columns_of,
    message_of,
    messages_of,
    plain,
    text_of,
)
from blockdraft.sources.text_files import parse_if_json
from blockdraft.target.chat import Message, Refused

FAILED = "the request failed"
FAILURES = ("error", "failed", "failure", "cancelled", "canceled", "timeout")
STATUSES = ("status_code", "status", "http_status")
EVENTS = re.compile(r"\s*+((:|event:|id:).*\n\s*+)*+data: ?\{")
CUT_SHORT = ("length", "content_filter")


def is_error(value: Any) -> bool:
    """Tables and typed logs have many ways to say that there was none."""
    if isinstance(value, dict):
        return any(map(is_error, value.values()))
    return bool(value) and plain(value) not in ("none", "null", "nan", "false", "0", "-", "{}")


def check_succeeded(fields: Fields) -> None:
    statuses = [plain(fields[key]) for key in STATUSES if key in fields]
    is_refused = any(each in FAILURES or re.match(r"[45]\d\d\b", each) for each in statuses)
    if is_refused or is_error(fields.get("error")):
        raise Refused(FAILED)


def is_response(value: Any) -> bool:
    """Whether this came from a server, as against an answer that happens to be JSON."""
    if not isinstance(value, dict):
        return chunks_of(value) is not None
    fields = columns_of(value)
    choices, error = fields.get("choices"), fields.get("error")
    return (
        (isinstance(choices, list) and all(isinstance(each, dict) for each in choices))
        or (isinstance(error, dict) and not {"code", "message"}.isdisjoint(columns_of(error)))
        or fields.get("object") in ("response", "error")
        or {"status_code", "body"} <= set(fields)
    )


def chunks_of(response: Any) -> list[Any] | None:
    """Those of a stream, logged as a list or as the text of its events."""
    if isinstance(response, str) and EVENTS.match(response):
        events = (line.strip().removeprefix("data:") for line in response.split("\n"))
        response = [chunk for chunk in map(parse_if_json, events) if isinstance(chunk, dict)]
    is_listed = isinstance(response, list) and response and isinstance(response[0], dict)
    return response if is_listed and {"choices", "error"} & set(columns_of(response[0])) else None


def listed(value: Any) -> list[Fields]:
    return [columns_of(each) for each in value] if isinstance(value, list) else []


def joined(chunks: list[Any]) -> Fields:
    """A stream's first choice, as a response that was not streamed would hold it."""
    texts: dict[str, list[str]] = {key: [] for key in ("content", *REASONING)}
    calls: dict[str, Fields] = {}
    finish = "length"  # unless the stream reaches its end
    for chunk in listed(chunks):
        check_succeeded(chunk)
        for choice in (each for each in listed(chunk.get("choices")) if not each.get("index")):
            delta = columns_of(choice.get("delta", {"content": choice.get("text")}))
            finish = choice.get("finish_reason", finish)
            for key, pieces in texts.items():
                pieces.append(text_of(delta.get(key, "")))
            for piece in listed(delta.get("tool_calls")):
                empty: Fields = {"id": piece.get("id"), "type": "function", "function": {}}
                function = calls.setdefault(str(piece.get("index")), empty)["function"]
                for key, text in columns_of(piece.get("function", {})).items():
                    function[key] = function.get(key, "") + text_of(text)
    message: Fields = {key: "".join(pieces) for key, pieces in texts.items()}
    return {"message": message | {"tool_calls": [*calls.values()]}, "finish_reason": finish}


def logged_answer(response: Any) -> tuple[Message, bool]:
    """The answer, and whether it was cut short."""
    if isinstance(response, dict):
        fields = columns_of(response)
        check_succeeded(fields)
        if "body" in fields:  # of a batch, or of an HTTP log
            return logged_answer(parse_if_json(fields["body"]))
        if choices := listed(fields.get("choices")):
            return answer_in(choices[0])
        if isinstance(output := fields.get("output"), list) and output:
            return messages_of(output)[0], fields.get("status") == "incomplete"
        if isinstance(fields.get("message"), dict):
            return answer_in(fields)
        if {"content", "tool_calls", "value"} & set(fields):
            return answer_in({"message": fields})
        raise Refused("its response holds no answer")
    if chunks := chunks_of(response):
        return answer_in(joined(chunks))
    if isinstance(response, list) and response and isinstance(response[0], dict):
        is_turn = {"role", "from"} & set(columns_of(response[0]))
        if is_turn:
            return message_of(response[0]), False
    return message_of({"role": "assistant", "content": response}), False


def answer_in(choice: Fields) -> tuple[Message, bool]:
    finish = plain(choice.get("finish_reason"))
    if finish in ("error", "abort"):
        raise Refused(FAILED)
    message = columns_of(choice.get("message", {"content": choice.get("text")}))
    return message_of({**message, "role": "assistant"}), finish in CUT_SHORT
