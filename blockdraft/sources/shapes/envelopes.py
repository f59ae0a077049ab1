"""A gateway's, tracer's or agent's record, to the plain request or chat within it."""

from blockdraft.sources.fields import Fields, has_any, object_in
from blockdraft.sources.shapes import (
    bedrock,
    genai,
    langfuse,
    langsmith,
    litellm,
    message_lines,
    mlflow,
    openinference,
    spans,
    swe_agent,
)
from blockdraft.sources.shapes.traces import UNKNOWN_INPUT, parse_input, request_body, turns_in
from blockdraft.target.chat import Refused

# Columns that may hold a whole request, as in OpenPipe's export and Anthropic's batches.
REQUEST_HOLDERS = ("input", "inputs", "params")
TASK_COLUMNS = ("instruction", "question", "problem", "prompt")


def call_in_span(span: Fields) -> Fields:
    attributes = spans.attributes_of(span)
    if openinference.span_kind(span, attributes):
        call = openinference.logged_call(span, attributes)
    elif mlflow.span_type(attributes):
        call = mlflow.logged_call(attributes)
    else:
        call = genai.logged_call(attributes)
    return call | {"error": spans.has_failed(span)}


def call_in_litellm_log(fields: Fields) -> Fields:
    """Its type of call stands for the URL, which tells raw text from a chat message."""
    is_raw = "text_completion" in str(fields["call_type"])
    return litellm.logged_call(fields) | ({"endpoint": "/completions"} if is_raw else {})


def call_in_unknown_export(fields: Fields) -> Fields | None:
    if has_any(fields, *TASK_COLUMNS, "request", "body"):
        return None  # any `input` is then the data that a task is about
    if "messages" in fields:
        if body := request_body(fields["messages"]):
            return fields | {"request": body}
        # OpenHands logs the other arguments of a completion apart.
        settings = object_in(fields.get("kwargs"))
        return settings | fields if settings and "response" in fields else None
    for key in REQUEST_HOLDERS:
        if body := request_body(fields.get(key)):
            rest = {name: value for name, value in fields.items() if name != key}
            return {"output": fields.get("outputs")} | rest | {"request": body}
    if has_any(fields, "trace_id", "span_id"):
        traced = parse_input(fields.get("input"))
        if isinstance(traced, dict | list) and not turns_in(traced):
            raise Refused(UNKNOWN_INPUT)
    return None


def has_own_prompt(fields: Fields) -> bool:
    """Whether a record is plain, even if some of its other keys are also a tracer's."""
    if has_any(fields, "input", "inputs"):
        return False
    if has_any(fields, *TASK_COLUMNS, "messages", "conversations", "request", "request_body"):
        return True
    return request_body(fields.get("body")) is not None


def plain_record(fields: Fields) -> Fields | None:
    """None if the record is plain already."""
    if litellm.is_log(fields):
        return call_in_litellm_log(fields)
    if has_own_prompt(fields) and not swe_agent.is_trajectory(fields):
        return call_in_unknown_export(fields)
    if spans.is_span(fields):
        return call_in_span(fields)
    if langfuse.is_observation(fields) or langfuse.is_trace(fields):
        return langfuse.logged_call(fields)
    if langsmith.is_run(fields):
        return langsmith.logged_call(fields)
    if bedrock.is_invocation_log(fields):
        return bedrock.logged_call(fields)
    if swe_agent.is_trajectory(fields):
        return swe_agent.chat_record(fields)
    if message_lines.is_for_display(fields):
        raise Refused("it is what Cline displays; name api_conversation_history.json")
    return call_in_unknown_export(fields)
