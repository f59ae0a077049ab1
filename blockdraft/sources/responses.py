"""A server's logged response, whole or streamed, to the answer in it."""

import re
from typing import Any, NamedTuple

from blockdraft.sources.fields import (
    Fields,
    fields_of,
    first_object,
    has_any,
    kind_of,
    normalize_name,
    object_in,
    objects_in,
    parse_if_literal,
)
from blockdraft.sources.files.text_files import parse_if_json
from blockdraft.sources.messages import messages_of
from blockdraft.sources.shapes import (
    anthropic,
    bedrock,
    gemini,
    langchain,
    openai_chat,
    openai_responses,
)
from blockdraft.sources.shapes.traces import turns_in
from blockdraft.target.chat import Message, Refused

FAILED = "the request failed"
NO_ANSWER = "its response holds no answer"
STATUS_KEYS = ("status_code", "status", "http_status", "response_status", "response_status_code")
FAILED_STATUSES = ("error", "failed", "failure", "cancelled", "canceled", "timeout")
HTTP_ERROR = re.compile(r"[45]\d\d\b")
NO_ERROR = ("none", "null", "nan", "false", "0", "-", "{}")  # as tables and typed logs spell it
SERVER_SENT_EVENTS = re.compile(r"\s*+((:|event:|id:).*\n\s*+)*+data: ?\{")
# What a server writes near the start of a response, as JSON or as Python prints it.
RESPONSE_AS_TEXT = re.compile(
    r"""\s*+(\[\s*+)?(?=\{).{0,300}?["'](
        object["']:\s*["'](chat\.completion|text_completion|response)
        | id["']:\s*["'](chatcmpl-|cmpl-|msg_|resp_)
        | role["']:\s*["']assistant["']
        | choices["']:\s*\[\s*\{\s*["'](index|message|delta|finish_reason)["']
        | candidates["']:\s*\[\s*\{\s*["']content["']
    )
    | (ChatCompletion|Completion|ModelResponse|Message|Response)\(id='
    """,
    re.VERBOSE | re.DOTALL,
)
# Anthropic's blocks, each with the key that holds its content.
BLOCK_KEYS = {
    "text": "text",
    "thinking": "thinking",
    "redacted_thinking": "data",
    "tool_use": "input",
}
OTHER_SPEAKERS = ("system", "user", "human", "tool")
REASON_KEYS = ("finish_reason", "stop_reason", "done_reason")
# The reasons of every API for an answer that ended before the model wrote its end token.
CUT_SHORT = (
    "length",
    "max_tokens",
    "model_context_window_exceeded",
    "stop_sequence",
    "pause_turn",
    "content_filter",
    "content_filtered",
    "guardrail_intervened",
    "refusal",
    "safety",
    "recitation",
)
# Servers write these around an answer, and a model that is asked for JSON hardly does.
ENVELOPE_KEYS = (*REASON_KEYS, "generations", "generated_text", "meta_info", "usagemetadata")


class LoggedAnswer(NamedTuple):
    message: Message
    cut: bool = False  # the server stopped it before the model did


def is_error(value: Any) -> bool:
    if isinstance(value, dict):
        return any(is_error(each) for each in value.values())
    return bool(value) and normalize_name(value) not in NO_ERROR


def check_succeeded(fields: Fields) -> None:
    for key in fields.keys() & STATUS_KEYS:
        status = normalize_name(fields[key])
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
    if anthropic.is_message(fields) or gemini.is_response(fields):
        return True
    return bedrock.is_converse_response(fields) or ("status_code" in fields and "body" in fields)


def is_answer_turn(fields: Fields) -> bool:
    if normalize_name(fields.get("role")) in ("assistant", "model"):
        return has_any(fields, "content", "parts", "tool_calls", "function_call")
    is_item = openai_responses.is_item(fields) and has_any(fields, "id", "call_id")
    return is_item or (langchain.is_message(fields) and langchain.type_name(fields) == "ai")


def is_envelope(value: Any) -> bool:
    """Whether the JSON that a log holds for a response wraps the answer, in any shape."""
    fields = fields_of(value) if isinstance(value, dict) else first_object(value)
    if is_answer_turn(fields) or is_answer_turn(object_in(fields.get("message"))):
        return True
    if turns_in(value) or turns_in(fields.get("messages")) or turns_in(fields.get("output")):
        return True
    counts_tokens = any("token" in key for key in object_in(fields.get("usage")))
    return counts_tokens or has_any(fields, *ENVELOPE_KEYS)


def is_tool_call(fields: Fields) -> bool:
    return "id" in fields and "name" in object_in(fields.get("function"))


def is_block(value: Any) -> bool:
    fields = fields_of(value) if isinstance(value, dict) else {}
    return BLOCK_KEYS.get(kind_of(fields)) in fields


def is_part_of_turn(value: Any) -> bool:
    """Whether this is an answer's blocks or tool calls, which tracers store without its role."""
    if isinstance(value, dict):
        return is_tool_call(first_object(fields_of(value).get("tool_calls")))
    if not isinstance(value, list) or not value:
        return False
    return all(map(is_block, value)) or is_tool_call(first_object(value))


def is_chunk(fields: Fields) -> bool:
    if has_any(fields, "choices", "error") or gemini.is_response(fields):
        return True
    return anthropic.is_event(fields) or openai_responses.is_event(fields)


def is_line_of_stream(fields: Fields) -> bool:
    """Stricter than `is_chunk`, since a model may write JSON Lines with `choices` too."""
    if fields.get("object") == "text_completion" or "delta" in first_object(fields.get("choices")):
        return True
    if "done" in fields and (is_answer_turn(object_in(fields.get("message"))) or "model" in fields):
        return has_any(fields, "message", "response")  # Ollama
    is_event = kind_of(fields) == "message_start" or openai_responses.is_event(fields)
    return is_event or gemini.is_response(fields)


def parse_response(value: Any) -> Any:
    """A response that was stored as text, or a stream as its lines. Others stay as they are."""
    value = parse_if_literal(value)
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    text = "\n".join(value) if is_lines else value
    if not isinstance(text, str):
        return value
    if SERVER_SENT_EVENTS.match(text):
        return text
    if text.lstrip().startswith("{"):
        chunks = list(filter(None, map(object_in, value if is_lines else text.split("\n"))))
        if any(map(is_line_of_stream, chunks)):
            return chunks
    return value


def stream_chunks(response: Any) -> list[Any] | None:
    """The chunks of a stream that was logged as a list, or as the text of its events."""
    if isinstance(response, str) and SERVER_SENT_EVENTS.match(response):
        lines = response.split("\n")
        payloads = [parse_if_json(line.strip().removeprefix("data:")) for line in lines]
        response = [payload for payload in payloads if isinstance(payload, dict)]
    elif {"event", "data"} <= first_object(response).keys():  # as a client of events lists them
        response = [object_in(object_in(event).get("data")) for event in response]
    return response if is_chunk(first_object(response)) else None


def is_stream(parsed: Any) -> bool:
    return is_line_of_stream(first_object(parsed))


def logged_answer(response: Any) -> LoggedAnswer:
    """The answer in a response, a stream, a list of messages or plain text."""
    if isinstance(response, dict):
        return answer_in_object(fields_of(response))
    if chunks := stream_chunks(response):
        return answer_in_stream(objects_in(chunks))
    first = first_object(response)
    if openai_responses.is_item(first) or kind_of(first) == "message":
        return answer_in_object({"output": response})
    if is_tool_call(first):
        return answer_in_object({"tool_calls": response})
    if has_any(first, "role", "from", "message") or langchain.is_message(first):
        return answer_in_object(first)
    return answer_in_choice({"text": response})


def answer_in_stream(chunks: list[Fields]) -> LoggedAnswer:
    for chunk in chunks:
        if kind_of(chunk) == "error":
            raise Refused(FAILED)
        check_succeeded(chunk)
    if anthropic.is_event(chunks[0]):
        return answer_in_object(anthropic.join_events(chunks))
    if openai_responses.is_event(chunks[0]):
        return answer_in_object(openai_responses.join_events(chunks))
    if gemini.is_response(chunks[0]):
        return answer_in_choice(gemini.join_candidates(chunks, is_stream=True))
    return answer_in_choice(openai_chat.join_chunks(chunks))


def answer_in_object(fields: Fields) -> LoggedAnswer:
    check_succeeded(fields)
    if "body" in fields:  # of a batch, or of an HTTP log
        return answer_in_body(fields["body"])
    if "role" not in fields and has_any(fields, "headers", *STATUS_KEYS):
        body = parse_response(fields.get("content"))  # as Python's HTTP clients name it
        check_readable(body)
        if is_response(body):
            return logged_answer(body)
    if choices := objects_in(fields.get("choices")):
        return answer_in_choice(choices[0])
    if gemini.is_response(fields):
        return answer_in_choice(gemini.join_candidates([fields], is_stream=False))
    if bedrock.is_converse_response(fields):
        return answer_in_choice(fields | object_in(fields["output"]))
    if "generations" in fields:
        return answer_in_choice(langchain.first_generation(fields))
    if langchain.is_message(fields):
        return answer_in_choice(langchain.choice_of(fields))
    is_incomplete = fields.get("status") == "incomplete"
    if openai_responses.is_item(fields):
        return LoggedAnswer(answer_turn([fields]), is_incomplete)
    output = fields.get("output")  # of the Responses API
    if isinstance(output, list) and output:
        is_incomplete = is_incomplete or object_in(output[-1]).get("status") == "incomplete"
        return LoggedAnswer(answer_turn(output), is_incomplete)
    if isinstance(fields.get("message"), dict):
        if fields.get("done") is False:
            raise Refused("its response is a piece of a stream")
        return answer_in_choice(fields)
    if has_any(fields, "content", "tool_calls", "function_call", "value", "parts", "role", "from"):
        answer = answer_in_choice(fields | {"message": fields})
        return LoggedAnswer(answer.message, answer.cut or is_incomplete)
    if "done" in fields and "response" in fields:  # Ollama's generate API
        return answer_in_choice(fields | {"text": fields["response"]})
    raise Refused(NO_ANSWER)


def answer_in_body(body: Any) -> LoggedAnswer:
    response = parse_response(body)
    check_readable(response)
    return logged_answer(response)


def check_readable(response: Any) -> None:
    """Refuses what is still text after `parse_response`, but is no model's answer."""
    if not isinstance(response, str):
        return
    if SERVER_SENT_EVENTS.match(response) and stream_chunks(response) is None:
        raise Refused("its response is a stream of an unknown shape")
    if RESPONSE_AS_TEXT.match(response):
        raise Refused("its response is cut short, or is not valid JSON")


def answer_turn(items: list[Any]) -> Message:
    turns = messages_of(items)
    if not turns or turns[0]["role"] != "assistant":
        raise Refused(NO_ANSWER)
    return turns[0]


def answer_in_choice(choice: Fields) -> LoggedAnswer:
    reason = normalize_name(next((choice[key] for key in REASON_KEYS if key in choice), ""))
    if reason in ("error", "abort"):
        raise Refused(FAILED)
    if has_any(choice, "message", "delta"):
        message = fields_of(choice.get("message", choice.get("delta")))
    elif "text" in choice:
        message = {"content": choice["text"]}
    else:
        raise Refused(NO_ANSWER)
    # vLLM and SGLang name the stop string that ended an answer, and give a token as a number.
    stop = choice.get("matched_stop", choice.get("stop_reason"))
    hit_stop_string = reason == "stop" and "finish_reason" in choice and isinstance(stop, str)
    if normalize_name(message.get("role", message.get("from"))) in OTHER_SPEAKERS:
        raise Refused(NO_ANSWER)
    turn = answer_turn([message | {"role": "assistant"}])
    return LoggedAnswer(turn, cut=reason in CUT_SHORT or hit_stop_string)
