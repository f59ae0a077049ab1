"""Google's generateContent API: `contents` of `parts`, and `candidates`."""

from typing import Any

from blockdraft.sources.content import text_of
from blockdraft.sources.fields import (
    Fields,
    as_list,
    first_object,
    has_any,
    object_in,
    objects_in,
    only,
)
from blockdraft.sources.shapes.openai_chat import (
    LOST_STREAM,
    function_tool,
    result_text,
    tool_call,
    tool_result,
)
from blockdraft.target.chat import Refused

SAMPLING = {
    "temperature": "temperature",
    "topp": "top_p",
    "topk": "top_k",
    "maxoutputtokens": "max_tokens",
}


def is_request(fields: Fields) -> bool:
    return "parts" in first_object(as_list(fields.get("contents")))


def is_response(fields: Fields) -> bool:
    candidate = first_object(fields.get("candidates"))
    return "parts" in object_in(candidate.get("content")) or "finish_reason" in candidate


def chat_messages(content: Fields, separator: str = "\n") -> list[Fields]:
    results = []
    texts: list[str] = []
    thoughts: list[str] = []
    calls = []
    for each in as_list(content["parts"]):
        part = {"text": each} if isinstance(each, str) else object_in(each)
        if "text" in part:
            (thoughts if part.get("thought") else texts).append(text_of(part["text"]))
        elif call := object_in(part.get("function_call")):
            call_id = call.get("id", call.get("name"))
            calls.append(tool_call(call_id, call.get("name"), call.get("args")))
        elif result := object_in(part.get("function_response")):
            call_id = result.get("id", result.get("name"))
            results.append(tool_result(call_id, result_text(result.get("response", ""))))
        elif not has_any(part, "thoughtsignature", "thought_signature"):
            raise Refused("its content is not text")
    if results and not texts:
        return results
    message = {
        "role": content.get("role", content.get("from", "user")),
        "content": separator.join(texts),
        "reasoning": separator.join(thoughts),
        "tool_calls": calls,
    }
    return [*results, message]


def chat_tools(tool: Fields) -> list[Fields]:
    tools = []
    for declaration in objects_in(tool["function_declarations"]):
        function = only(declaration, "name", "description")
        for key in ("parameters", "parametersjsonschema", "parameters_json_schema"):
            if key in declaration:
                function["parameters"] = declaration[key]
        tools.append(function_tool(function))
    return tools


def chat_request(fields: Fields) -> Fields:
    fields = object_in(fields.get("config")) | fields  # where the SDK's arguments hold the rest
    request: Fields = {"messages": as_list(fields["contents"])} | only(fields, "tools")
    system: Any = fields.get("system_instruction", "")
    request["system"] = system.get("parts") if isinstance(system, dict) else system
    for key, value in (fields | object_in(fields.get("generation_config"))).items():
        if name := SAMPLING.get(key.replace("_", "")):
            request[name] = value
    return request


def join_candidates(chunks: list[Fields], is_stream: bool) -> Fields:
    """The first candidate of a response, or of a stream's chunks, as a choice."""
    parts = []
    finish_reason = LOST_STREAM if is_stream else None
    for chunk in chunks:
        candidate = first_object(chunk.get("candidates"))
        parts += as_list(object_in(candidate.get("content")).get("parts", []))
        finish_reason = candidate.get("finish_reason", finish_reason)
    *_, message = chat_messages({"role": "model", "parts": parts}, separator="")
    return {"message": message, "finish_reason": finish_reason}
