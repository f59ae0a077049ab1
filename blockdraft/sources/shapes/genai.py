"""OpenTelemetry's conventions for generative AI: the attributes under `gen_ai`."""

from typing import Any

from blockdraft.sources.fields import Fields, as_list, kind_of, object_in, objects_in, only
from blockdraft.sources.files.text_files import parse_if_json
from blockdraft.sources.shapes.openai_chat import (
    function_tool,
    result_text,
    tool_call,
    tool_result,
)
from blockdraft.sources.shapes.spans import at, numbered
from blockdraft.sources.shapes.traces import NO_MODEL_CALL, NOT_RECORDED, settings_in
from blockdraft.target.chat import Refused

MODEL_CALLS = ("chat", "generate_content", "text_completion", "completion")


def has_typed_parts(message: Fields) -> bool:
    return any(isinstance(part, dict) and "type" in part for part in as_list(message["parts"]))


def chat_messages(message: Fields) -> list[Fields]:
    results = []
    content = []
    calls = []
    for part in objects_in(as_list(message["parts"])):
        if kind_of(part) == "tool_call":
            calls.append(tool_call(part.get("id"), part.get("name"), part.get("arguments")))
        elif kind_of(part) == "tool_call_response":
            result = part.get("response", part.get("result", ""))
            results.append(tool_result(part.get("id"), result_text(result)))
        elif kind_of(part) in ("text", "reasoning"):
            content.append({"text": part.get("content")} | part)
        else:
            content.append(part)
    if content or calls:
        return [*results, only(message, "role", "name") | {"content": content, "tool_calls": calls}]
    return results


def flat_message(flat: Any) -> Fields:
    """OpenLLMetry's older spelling: `gen_ai.prompt.0.role` and so on."""
    calls = [
        tool_call(at(call, "id"), at(call, "name"), at(call, "arguments"))
        for call in numbered(at(flat, "tool_calls"))
    ]
    message = only(object_in(flat), "role", "content", "tool_call_id", "finish_reason")
    parts = parse_if_json(message.get("content"))  # a list of parts is stored as its JSON text
    if isinstance(parts, list) and parts and all("type" in object_in(part) for part in parts):
        message["content"] = parts
    return message | {"tool_calls": calls}


def tools_in(attributes: Fields) -> list[Any]:
    tools = numbered(at(attributes, "gen_ai.tool.definitions"))
    for flat in numbered(at(attributes, "llm.request.functions")):
        function = only(object_in(flat), "name", "description")
        function["parameters"] = parse_if_json(at(flat, "parameters"))
        tools.append(function_tool(function))
    return tools


def messages_at(attributes: Fields, path: str, older_path: str) -> list[Any]:
    messages = numbered(at(attributes, path))
    return messages or [flat_message(flat) for flat in numbered(at(attributes, older_path))]


def logged_call(attributes: Fields) -> Fields:
    operation = at(attributes, "gen_ai.operation.name") or at(attributes, "llm.request.type")
    messages = messages_at(attributes, "gen_ai.input.messages", "gen_ai.prompt")
    if operation not in MODEL_CALLS and (operation or not messages):
        raise Refused(NO_MODEL_CALL)
    if not messages:
        raise Refused(NOT_RECORDED)
    if system := numbered(at(attributes, "gen_ai.system_instructions")):
        messages = [{"role": "system", "parts": system}, *messages]
    request = settings_in(at(attributes, "gen_ai.request"))
    request |= {"messages": messages, "tools": tools_in(attributes)}
    call = {"request": request, "session_id": at(attributes, "gen_ai.conversation.id")}
    if answers := objects_in(
        messages_at(attributes, "gen_ai.output.messages", "gen_ai.completion")
    ):
        reasons = numbered(at(attributes, "gen_ai.response.finish_reasons")) or [None]
        finish_reason = answers[0].get("finish_reason", reasons[0])
        call["response"] = {"choices": [{"message": answers[0], "finish_reason": finish_reason}]}
    return call
