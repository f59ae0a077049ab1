"""Messages, tool calls and tools, as logs and datasets spell them, to OpenAI's chat format."""

import re
from collections.abc import Iterator
from typing import Any

from blockdraft.sources.content import REASONING_KEYS, split_content, text_of
from blockdraft.sources.fields import (
    Fields,
    as_list,
    fields_of,
    has_any,
    kind_of,
    normalize_name,
    objects_in,
)
from blockdraft.sources.files.text_files import parse_if_json
from blockdraft.sources.shapes import (
    anthropic,
    bedrock,
    gemini,
    genai,
    langchain,
    openai_responses,
    swe_agent,
)
from blockdraft.sources.shapes.openai_chat import function_tool, tool_call
from blockdraft.target.chat import Message, Refused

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
CONTENT_KEYS = ("content", "value", "refusal", "text", "message", "system_prompt")
# A turn that has only these is truly empty. With any other key, its text may be under that.
KEY_WITHOUT_TEXT = re.compile(
    r"role|from|name|type|status|weight|model|finish_reason"
    r"|date|ts|uuid|(.*[ _-])?(id|at|time|timestamp)"
)
# Tools that only the API's maker runs, which vLLM and SGLang show to no template. A `namespace` of
# functions is left out too, although vLLM flattens it and shows its functions.
BUILT_IN_TOOL = re.compile(
    r"(web_search|file_search|tool_search|code_interpreter|image_generation|computer|mcp).*"
    r"|namespace|local_shell|shell|apply_patch|\w+_\d{8}"
)


def tool_call_of(record: Any) -> Fields:
    call = fields_of(record)
    if "custom" in call:
        custom = fields_of(call["custom"])
        call = tool_call(call.get("id"), custom.get("name"), {"input": custom.get("input", "")})
    elif "function" not in call and "args" in call:
        call = tool_call(call.get("id"), call.get("name"), call["args"])
    elif "function" not in call:
        call = {"type": "function", "function": call}
    function = fields_of(call["function"])
    if "name" not in function:
        raise Refused("a tool call has an unknown shape")
    # Logs hold the arguments as a JSON string, and servers parse it before the chat template.
    function["arguments"] = parse_if_json(function.get("arguments") or {})
    call["function"] = function
    call.pop("index", None)  # only streams have it
    return fields_of(call)


def chat_tools(tool: Fields, is_legacy: bool) -> list[Fields]:
    kind = kind_of(tool)
    if "function" in tool:
        return [tool | {"function": fields_of(tool["function"])}]
    if "input_schema" in tool:
        return [anthropic.chat_tool(tool)]
    if "function_declarations" in tool:
        return gemini.chat_tools(tool)
    if kind == "custom":
        return [openai_responses.custom_tool(fields_of(tool.get("custom", tool)))]
    if "name" in tool and (is_legacy or kind == "function"):
        # The legacy `functions` and the Responses API do not nest the definition.
        return [function_tool({key: value for key, value in tool.items() if key != "type"})]
    return [] if BUILT_IN_TOOL.fullmatch(kind) else [tool]


def tools_of(fields: Fields) -> list[Any] | None:
    """A request's tools. The keys within their parameters are the user's, and keep their case."""
    definitions = parse_if_json(fields.get("tools") or fields.get("functions"))
    if not isinstance(definitions, list):
        return bedrock.chat_tools(fields.get("toolconfig")) or None
    tools = []
    for definition in definitions:
        tools += chat_tools(fields_of(parse_if_json(definition)), is_legacy="tools" not in fields)
    return tools or None


def check_truly_empty(fields: Fields) -> None:
    for key, value in fields.items():
        if value and isinstance(value, str | list | dict) and not KEY_WITHOUT_TEXT.fullmatch(key):
            raise Refused(f"a turn has no content, but the unknown key {key!r:.40}")


def message_of(record: Any) -> Message:
    """A message in OpenAI's or ShareGPT's spelling."""
    fields = fields_of(record)
    role = normalize_name(fields.get("role", fields.get("from")))
    if role not in ROLES:
        if "type" in fields and not has_any(fields, "role", "from"):
            raise Refused(f"it has an item of the unknown type {kind_of(fields)!r:.40}")
        raise Refused(f"it has the unknown role {role!r:.40}")
    content = next((fields[key] for key in CONTENT_KEYS if fields.get(key, "") != ""), "")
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
    if not (reasoning or calls or has_any(fields, *CONTENT_KEYS)):
        check_truly_empty(fields)
    return message


def in_chat_spelling(fields: Fields) -> list[Fields]:
    """A message of any API. One that holds the results of tool calls becomes several."""
    if openai_responses.is_item(fields):
        return openai_responses.chat_messages(fields)
    if swe_agent.is_exit(fields):
        return []
    if langchain.is_message(fields):
        return [langchain.chat_message(fields)]
    if "parts" in fields and not fields.get("content"):
        if not fields["parts"] and normalize_name(fields.get("role")) == "user":
            raise Refused("the log leaves out its text")
        api = genai if genai.has_typed_parts(fields) else gemini
        return api.chat_messages(fields)
    if bedrock.has_converse_blocks(fields):
        return anthropic.chat_messages(bedrock.anthropic_message(fields))
    if anthropic.has_tool_blocks(fields):
        return anthropic.chat_messages(fields)
    return [fields]


def items_in(records: list[Any]) -> Iterator[Fields]:
    for record in records:
        fields = fields_of(record)
        if fields.get("object") == "response":  # mini-swe-agent keeps whole responses
            yield from objects_in(fields.get("output"))
        elif "role" in fields and record.get("content", "") is None:
            yield {"content": ""} | fields  # the turn says itself that it is empty
        else:
            yield fields


def messages_of(records: list[Any]) -> list[Message]:
    """Messages in any API's spelling, in that of the chat API."""
    items = list(items_in(records))
    messages = [message_of(each) for item in items for each in in_chat_spelling(item)]
    if any(openai_responses.is_item(item) or kind_of(item) == "message" for item in items):
        return list(openai_responses.join_turns(messages))
    return messages
