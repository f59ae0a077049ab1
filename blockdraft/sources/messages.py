"""Messages, tool calls and tools, as logs and datasets spell them, to OpenAI's chat format."""

from typing import Any

from blockdraft.sources.text_files import parse_if_json
from blockdraft.target.chat import Message, Refused

Fields = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Some loggers write these in camel case, which is "toolcalls" once it is in lower case.
SNAKE_CASE_KEYS = (
    "conversation_id",
    "custom_id",
    "finish_reason",
    "function_call",
    "reasoning_content",
    "session_id",
    "status_code",
    "thread_id",
    "tool_call_id",
    "tool_calls",
)
TO_SNAKE_CASE = {key.replace("_", ""): key for key in SNAKE_CASE_KEYS}


def normalize_name(name: object) -> str:
    lowered = str(name).strip().lower()
    return TO_SNAKE_CASE.get(lowered, lowered)


def fields_of(record: Any) -> Fields:
    """An object's fields under their normalized names, without the null ones."""
    if not isinstance(record, dict):
        raise Refused("an object was expected")
    return {normalize_name(key): value for key, value in record.items() if value is not None}


def has_any(fields: Fields, *keys: str) -> bool:
    return any(key in fields for key in keys)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def split_content(content: Any) -> tuple[str, str]:
    """The text and the reasoning of a message's content, which is a string or a list of parts."""
    if isinstance(content, str | int | float):
        return str(content), ""
    if not isinstance(content, list | dict):
        raise Refused("its content is not text")
    texts: list[str] = []
    thoughts: list[str] = []
    for each in as_list(content):
        part = {"text": each} if isinstance(each, str) else fields_of(each)
        kind = normalize_name(part.get("type", "text"))
        text = part.get("text", part.get(kind))
        if kind in REASONING_KEYS:
            thoughts.append(text_of(text or ""))
        elif isinstance(text, str) and ("text" in part or kind == "refusal"):
            texts.append(text)
        else:
            raise Refused(f"its content is not text (a part of type {kind:.40})")
    return "\n".join(texts), "\n".join(thoughts)


def text_of(content: Any) -> str:
    return split_content(content)[0]


def tool_call_of(record: Any) -> Fields:
    call = fields_of(record)
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = fields_of(call["function"])
    # Logs hold the arguments as a JSON string, and servers parse it before the chat template.
    function["arguments"] = parse_if_json(function.get("arguments") or {})
    call["function"] = function
    call.pop("index", None)  # only streams have it
    return call


def tools_of(fields: Fields) -> list[Any] | None:
    """A request's tools. The keys within their parameters are the user's, and keep their case."""
    definitions = parse_if_json(fields.get("tools") or fields.get("functions"))
    if not isinstance(definitions, list):
        return None
    is_legacy = "tools" not in fields
    tools = []
    for definition in definitions:
        tool = fields_of(parse_if_json(definition))
        if "function" in tool:
            tool["function"] = fields_of(tool["function"])
        elif "name" in tool and (is_legacy or tool.get("type") == "function"):
            # The legacy `functions` and the Responses API do not nest the definition.
            function = {key: value for key, value in tool.items() if key != "type"}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return tools or None


def message_of(record: Any) -> Message:
    """A message in OpenAI's or ShareGPT's spelling."""
    fields = fields_of(record)
    role = normalize_name(fields.get("role", fields.get("from")))
    if role not in ROLES:
        raise Refused(f"it has the unknown role {role!r:.40}")
    content = next((fields[key] for key in ("content", "value", "refusal") if key in fields), "")
    text, reasoning = split_content(content)
    if role == "function_call":  # ShareGPT holds the call as the message's text
        calls = parse_if_json(text)
        text = ""
    else:
        calls = parse_if_json(fields.get("tool_calls") or fields.get("function_call"))

    message: Message = {"role": ROLES[role], "content": text}
    for key in ("name", "tool_call_id"):
        if key in fields:
            message[key] = text_of(fields[key])
    for key in REASONING_KEYS:
        if fields.get(key):
            reasoning = text_of(fields[key])
            break
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [tool_call_of(call) for call in as_list(calls)]
    return message


def item_of(record: Any) -> tuple[Message, bool]:
    """A message or an item of the Responses API, and whether it is only a fragment of a turn."""
    item = fields_of(record)
    kind = None if "role" in item else normalize_name(item.get("type"))
    if kind == "reasoning":
        reasoning = text_of(item.get("content") or item.get("summary") or "")
        return message_of({"role": "assistant", "reasoning": reasoning}), True
    if kind == "function_call":
        function = {"name": item.get("name"), "arguments": item.get("arguments")}
        call = {"id": item.get("call_id"), "type": "function", "function": function}
        return message_of({"role": "assistant", "tool_calls": [call]}), True
    if kind == "function_call_output":
        item = {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    return message_of(item), False


def extend_message(message: Message, fragment: Message) -> None:
    for key, value in fragment.items():
        if key in message and key in ("content", "reasoning_content", "tool_calls"):
            message[key] += value
        else:
            message[key] = value


def messages_of(records: list[Any]) -> list[Message]:
    """The Responses API lists a turn's reasoning, text and calls apart. They become one message."""
    messages: list[Message] = []
    follows_fragment = False
    for record in records:
        message, is_fragment = item_of(record)
        previous_role = messages[-1]["role"] if messages else None
        both_assistant = previous_role == "assistant" and message["role"] == "assistant"
        if both_assistant and (is_fragment or follows_fragment):
            extend_message(messages[-1], message)
        else:
            messages.append(message)
        follows_fragment = is_fragment
    return messages
