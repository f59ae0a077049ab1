"""Langfuse's observations, from its API, its tables or its export to blob storage."""

from blockdraft.sources.fields import Fields, has_any, object_in, objects_in, only
from blockdraft.sources.shapes.traces import (
    NO_MODEL_CALL,
    NOT_RECORDED,
    settings_in,
    traced_request,
    unquoted,
)
from blockdraft.target.chat import Refused

OBSERVATION_TYPES = (
    "GENERATION",
    "SPAN",
    "EVENT",
    "AGENT",
    "TOOL",
    "CHAIN",
    "RETRIEVER",
    "EVALUATOR",
    "EMBEDDING",
    "GUARDRAIL",
)
TRUNCATED = "<truncated due to size exceeding limit>"  # what its SDK sends in place of a field


def is_observation(fields: Fields) -> bool:
    if fields.get("type") not in OBSERVATION_TYPES:
        return False
    return "trace_id" in fields or ("id" in fields and has_any(fields, "input", "output"))


def is_trace(fields: Fields) -> bool:
    return "id" in fields and "timestamp" in fields and has_any(fields, "bookmarked", "htmlpath")


def observations_in(fields: Fields) -> list[Fields]:
    """Of a trace that holds them whole. They take its session."""
    listed = fields.get("observations")
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        return []
    trace = object_in(fields.get("trace")) or fields  # a download from the UI has it apart
    session = only(trace, "session_id")
    return [session | each for each in objects_in(listed) if is_observation(each)]


def with_tools_apart(request: Fields) -> Fields:
    """Langfuse's LangChain handler lists each tool's definition as a last message."""
    messages = []
    tools = []
    for message in objects_in(request.get("messages")):
        is_result = "tool_call_id" in message or not isinstance(message.get("content"), dict)
        if message.get("role") == "tool" and not is_result:
            tools.append(message["content"])
        else:
            messages.append(message)
    return request | {"messages": messages, "tools": tools} if tools else request


def logged_call(fields: Fields) -> Fields:
    if not is_observation(fields):
        raise Refused("it is a whole trace; export its observations")
    if fields["type"] != "GENERATION":
        raise Refused(NO_MODEL_CALL)
    traced, output = unquoted(fields.get("input")), unquoted(fields.get("output"))
    if TRUNCATED in (traced, output):
        raise Refused(NOT_RECORDED)
    if isinstance(object_in(output).get("completion"), str):  # a wrapper, or the model's own JSON
        raise Refused("its output has an unknown shape")
    request = with_tools_apart(traced_request(traced))
    return {
        "request": settings_in(fields.get("model_parameters")) | request,
        "response": output,
        "error": fields.get("level") == "ERROR",
    } | only(fields, "session_id", "metadata")
