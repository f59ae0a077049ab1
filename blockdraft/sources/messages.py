"""One turn, a call or a tool, as logs and datasets spell it, to OpenAI's chat form."""

from typing import Any

from blockdraft.sources.text_files import parse_if_json
from blockdraft.target.chat import Message, Refused

Fields = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(["gpt", "chatgpt", "model", "ai", "bot", "function_call"], "assistant"),
    **{"human": "user", "function": "tool", "observation": "tool"},
}
REASONING = ("reasoning_content", "reasoning", "thinking")
# Keys that some loggers write in camel case.
JOINED = {
    name.replace("_", ""): name
    for name in (
        *("tool_calls", "tool_call_id", "function_call", "reasoning_content", "finish_reason"),
        *("status_code", "custom_id", "session_id", "conversation_id", "thread_id"),
    )
}


def plain(name: object) -> str:
    lowered = str(name).strip().lower()
    return JOINED.get(lowered, lowered)


def columns_of(record: Any) -> Fields:
    if not isinstance(record, dict):
        raise Refused("an object was expected")
    return {plain(key): value for key, value in record.items() if value is not None}


def split_content(content: Any) -> tuple[str, str]:
    """Its text, and the reasoning among its parts."""
    if isinstance(content, str | int | float):
        return str(content), ""
    if not isinstance(content, list | dict):
        raise Refused("its content is not text")
    texts: list[str] = []
    thoughts: list[str] = []
    for each in content if isinstance(content, list) else [content]:
        part = {"text": each} if isinstance(each, str) else columns_of(each)
        kind = plain(part.get("type", "text"))
        text = part.get("text", part.get(kind))
        if kind in REASONING:
            thoughts.append(text_of(text or ""))
        elif isinstance(text, str) and ("text" in part or kind == "refusal"):
            texts.append(text)
        else:
            raise Refused(f"its content is not text (a part of type {kind:.40})")
    return "\n".join(texts), "\n".join(thoughts)


def text_of(content: Any) -> str:
    return split_content(content)[0]


def tool_call_of(record: Any) -> Fields:
    """Logs hold a call's arguments as a JSON string. Servers parse it before the template."""
    call = columns_of(record)
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = columns_of(call["function"])
    function["arguments"] = parse_if_json(function.get("arguments") or {})
    return {key: value for key, value in call.items() if key != "index"} | {"function": function}


def tools_of(fields: Fields) -> list[Any] | None:
    """The keys within a tool's parameters are the user's, and keep their case."""
    found = parse_if_json(fields.get("tools") or fields.get("functions"))
    if not isinstance(found, list):
        return None
    tools = []
    for each in found:
        tool = columns_of(parse_if_json(each))
        if "function" in tool:
            tool["function"] = columns_of(tool["function"])
        elif "name" in tool and ("tools" not in fields or tool.get("type") == "function"):
            function = {key: value for key, value in tool.items() if key != "type"}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return tools or None


def message_of(record: Any) -> Message:
    fields = columns_of(record)
    role = plain(fields.get("role", fields.get("from")))
    if role not in ROLES:
        raise Refused(f"it has the unknown role {role!r:.40}")
    text, thoughts = split_content(
        next((fields[key] for key in ("content", "value", "refusal") if key in fields), "")
    )
    calls = parse_if_json(fields.get("tool_calls") or fields.get("function_call"))
    if role == "function_call":
        text, calls = "", parse_if_json(text)
    message: Message = {"role": ROLES[role], "content": text}
    message |= {key: text_of(fields[key]) for key in ("name", "tool_call_id") if key in fields}
    if thoughts := next((text_of(fields[key]) for key in REASONING if fields.get(key)), thoughts):
        message["reasoning_content"] = thoughts
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [tool_call_of(call) for call in listed]
    return message


def item_of(record: Any) -> tuple[Message, bool]:
    """A message or an item of the Responses API, and whether it is only a piece of a turn."""
    item = columns_of(record)
    kind = None if "role" in item else plain(item.get("type"))
    if kind == "reasoning":
        thoughts = text_of(item.get("content") or item.get("summary") or "")
        return message_of({"role": "assistant", "reasoning": thoughts}), True
    if kind == "function_call":
        function = {key: item.get(key) for key in ("name", "arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return message_of({"role": "assistant", "tool_calls": [call]}), True
    if kind == "function_call_output":
        item = {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return message_of(item), False


def messages_of(records: list[Any]) -> list[Message]:
    messages: list[Message] = []
    was_piece = False
    for message, is_piece in map(item_of, records):
        last = messages[-1] if messages else {}
        if (is_piece or was_piece) and last.get("role") == message["role"] == "assistant":
            for key, value in message.items():
                if key in last and key in ("content", "reasoning_content", "tool_calls"):
                    last[key] += value
                else:
                    last[key] = value
        else:
            messages.append(message)
        was_piece = is_piece
    return messages
