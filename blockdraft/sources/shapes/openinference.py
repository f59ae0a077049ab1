"""OpenInference's attributes of a span, which Arize Phoenix exports."""

from typing import Any

from blockdraft.sources.fields import Fields, has_any, object_in
from blockdraft.sources.shapes.openai_chat import tool_call
from blockdraft.sources.shapes.spans import at, numbered
from blockdraft.sources.shapes.traces import (
    NO_MODEL_CALL,
    NOT_RECORDED,
    request_body,
    settings_in,
)
from blockdraft.target.chat import Refused

REDACTED = "__REDACTED__"


def span_kind(span: Fields, attributes: Fields) -> Any:
    """Phoenix moves it from the attributes to a column."""
    kind = at(attributes, "openinference.span.kind")
    return kind or ("LLM" if span.get("span_kind") == "LLM" else None)


def chat_message(entry: Any) -> Fields:
    flat = at(entry, "message")
    message = {key: at(flat, key) for key in ("role", "content", "name", "tool_call_id")}
    if parts := numbered(at(flat, "contents")):
        message["content"] = [at(part, "message_content") for part in parts]
    if REDACTED in str(message["content"]):
        raise Refused(NOT_RECORDED)
    calls = [at(call, "tool_call") for call in numbered(at(flat, "tool_calls"))]
    message["tool_calls"] = [
        tool_call(at(call, "id"), at(call, "function.name"), at(call, "function.arguments"))
        for call in calls
    ]
    return message


def logged_request(attributes: Fields) -> Fields:
    request = settings_in(at(attributes, "llm.invocation_parameters"))
    # The body as it was sent is exact, and is one attribute however long the history is.
    if body := request_body(at(attributes, "input.value")):
        request |= body
    elif messages := numbered(at(attributes, "llm.input_messages")):
        request["messages"] = [chat_message(each) for each in messages]
    else:
        raise Refused(NOT_RECORDED)
    if not request.get("tools"):
        tools = numbered(at(attributes, "llm.tools"))
        request["tools"] = [at(tool, "tool.json_schema") for tool in tools]
    return request


def logged_response(attributes: Fields) -> Fields | None:
    body = object_in(at(attributes, "output.value"))
    is_whole = at(attributes, "output.mime_type") == "application/json"
    if is_whole and has_any(body, "choices", "stop_reason", "candidates", "generations", "object"):
        return body
    if messages := numbered(at(attributes, "llm.output_messages")):
        reason = at(attributes, "llm.finish_reason")
        return {"choices": [{"message": chat_message(messages[0]), "finish_reason": reason}]}
    return None


def logged_call(span: Fields, attributes: Fields) -> Fields:
    if span_kind(span, attributes) != "LLM":
        raise Refused(NO_MODEL_CALL)
    return {
        "request": logged_request(attributes),
        "response": logged_response(attributes),
        "session_id": at(attributes, "session.id"),
        "metadata": at(attributes, "metadata"),
    }
