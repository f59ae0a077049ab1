"""LangChain's messages, as `dumpd`, `messages_to_dict` and `model_dump` write them."""

from typing import Any

from blockdraft.sources.fields import Fields, as_list, kind_of, object_in, objects_in, only
from blockdraft.sources.shapes.openai_chat import tool_call

ROLES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool"}
CALL_BLOCKS = ("tool_use", "tool_call", "function_call")  # which repeat `tool_calls`


def type_name(fields: Fields) -> str:
    """The same for a message and its chunk, such as "ai" for an AIMessage."""
    name = as_list(fields.get("id") or "")[-1] if "lc" in fields else kind_of(fields)
    return str(name).lower().removesuffix("chunk").removesuffix("message")


def body_of(fields: Fields) -> Fields:
    return object_in(fields.get("kwargs") or fields.get("data")) or fields


def is_message(fields: Fields) -> bool:
    if "role" in fields or "from" in fields:
        return False
    return type_name(fields) in (*ROLES, "chat") and "content" in body_of(fields)


def chat_message(fields: Fields) -> Fields:
    body = body_of(fields)
    extras = object_in(body.get("additional_kwargs"))
    message = only(extras, "tool_calls", "function_call", "reasoning_content")
    message |= only(body, "content", "name", "tool_call_id")
    message["role"] = ROLES.get(type_name(fields), body.get("role"))
    if calls := objects_in(body.get("tool_calls")) + objects_in(body.get("invalid_tool_calls")):
        message["tool_calls"] = [
            tool_call(call.get("id"), call.get("name"), call.get("args")) for call in calls
        ]
        if isinstance(content := message["content"], list):
            message["content"] = [part for part in content if not is_call_block(part)]
    return message


def is_call_block(part: Any) -> bool:
    return isinstance(part, dict) and kind_of(part) in CALL_BLOCKS


def choice_of(fields: Fields) -> Fields:
    metadata = object_in(body_of(fields).get("response_metadata"))
    reasons = only(metadata, "finish_reason", "stop_reason", "done_reason")
    return {"message": chat_message(fields)} | reasons


def first_generation(result: Fields) -> Fields:
    """Of an LLMResult, as a choice. It lists the samples of each prompt."""
    generations = as_list(result["generations"])
    samples = objects_in(as_list(generations[0]) if generations else [])
    if not samples:
        return {}
    reason = only(object_in(samples[0].get("generation_info")), "finish_reason")
    message = object_in(samples[0].get("message"))
    if is_message(message):
        return choice_of(message) | reason
    return only(samples[0], "text") | reason
