"""LiteLLM's standard logging payload, and the rows of its spend logs."""

from blockdraft.sources.content import text_of
from blockdraft.sources.fields import Fields, first_object, has_any, object_in, only
from blockdraft.sources.shapes.traces import NOT_RECORDED, settings_in, traced_request
from blockdraft.target.chat import Refused

CALLS_FOR_TEXT = ("completion", "responses", "messages", "generate_content", "pass_through")
REDACTED = "redacted-by-litellm"
TRUNCATED = "... (litellm_truncated skipped "


def is_log(fields: Fields) -> bool:
    return "call_type" in fields and has_any(fields, "proxy_server_request", "model_parameters")


def payload_request(fields: Fields, call_type: str) -> Fields:
    """The payload holds the input of every API under `messages`."""
    request = traced_request(fields.get("messages"))
    if "text_completion" in call_type and "messages" in request:
        request = {"prompt": text_of(first_object(request["messages"]).get("content", ""))}
    elif "responses" in call_type and "messages" in request:
        request = {"input": request["messages"]}
    return settings_in(fields.get("model_parameters")) | request


def logged_call(fields: Fields) -> Fields:
    call_type = str(fields["call_type"])
    if call_type and not any(name in call_type for name in CALLS_FOR_TEXT):
        raise Refused("it asks for no text")
    request = object_in(fields.get("proxy_server_request")) or payload_request(fields, call_type)
    response = fields.get("response")
    text = str([only(request, "messages", "input", "prompt", "system", "instructions"), response])
    if f"'{REDACTED}'" in text or f'"{REDACTED}"' in text:
        raise Refused(NOT_RECORDED)
    if TRUNCATED in text:
        raise Refused("LiteLLM has shortened it; raise MAX_STRING_LENGTH_PROMPT_IN_DB")
    call = {"request": request, "response": None if response in ("{}", {}) else response}
    if "proxy_server_request" not in fields:  # a spend log makes up a session for each request
        call |= only(fields, "session_id")
    return call | only(fields, "status", "metadata")
