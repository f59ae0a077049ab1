"""Anthropic's Messages API, which Claude Code speaks, translated as SGLang and vLLM do."""

from collections import defaultdict
from typing import Any

from blockdraft.sources.content import text_of
from blockdraft.sources.fields import Fields, kind_of, object_in, only
from blockdraft.sources.shapes.openai_chat import LOST_STREAM, function_tool, tool_call, tool_result
from blockdraft.target.chat import Refused

TOOL_BLOCKS = ("tool_use", "tool_result")
EVENTS = ("message_start", "content_block_start", "content_block_delta", "ping")
# The key of a delta's text, and that of the block which it extends.
DELTA_KEYS = {"text": "text", "thinking": "thinking", "partial_json": "input"}


def blocks_of(content: Any) -> list[Fields]:
    if not isinstance(content, list):
        content = [content] if content else []
    return [
        object_in(each) if isinstance(each, dict) else {"type": "text", "text": each}
        for each in content
    ]


def has_tool_blocks(message: Fields) -> bool:
    content = message.get("content")
    if not isinstance(content, list):
        return False
    return any(kind_of(block) in TOOL_BLOCKS for block in blocks_of(content))


def chat_messages(message: Fields) -> list[Fields]:
    """Tool calls leave the content, and each result becomes a message at its place."""
    messages = []
    parts: list[Fields] = []
    calls = []
    for block in blocks_of(message["content"]):
        kind = kind_of(block)
        if kind == "tool_use":
            calls.append(tool_call(block.get("id"), block.get("name"), block.get("input")))
        elif kind == "tool_result":
            if parts:
                messages.append(message | {"content": parts})
                parts = []
            messages.append(tool_result(block.get("tool_use_id"), block.get("content", "")))
        else:
            parts.append(block)
    if parts or calls:
        messages.append(message | {"content": parts, "tool_calls": calls})
    return messages


def chat_tool(tool: Fields) -> Fields:
    function = only(tool, "name", "description") | {"parameters": tool["input_schema"]}
    deferred = only(tool, "defer_loading")
    return function_tool(function | only(tool, "strict") | deferred) | deferred


def is_message(fields: Fields) -> bool:
    is_typed = kind_of(fields) == "message" and fields.get("role") == "assistant"
    return isinstance(fields.get("content"), list) and (is_typed or "stop_reason" in fields)


def is_event(fields: Fields) -> bool:
    return kind_of(fields) in EVENTS


def join_events(events: list[Fields]) -> Fields:
    """A stream, as the message that it would have been."""
    blocks: dict[str, Fields] = {}
    deltas: dict[tuple[str, str], list[str]] = defaultdict(list)
    stop_reason = LOST_STREAM
    for event in events:
        index = str(event.get("index"))
        delta = object_in(event.get("delta"))
        if kind_of(event) == "content_block_start":
            blocks[index] = object_in(event.get("content_block"))
        elif kind_of(event) == "content_block_delta":
            for key in DELTA_KEYS.keys() & delta.keys():
                deltas[index, DELTA_KEYS[key]].append(text_of(delta[key]))
        stop_reason = delta.get("stop_reason", stop_reason)
    for (index, key), texts in deltas.items():
        if index not in blocks:
            raise Refused("its stream lacks its first events")
        start = "" if key == "input" else text_of(blocks[index].get(key, ""))
        blocks[index][key] = start + "".join(texts)
    return {"content": list(blocks.values()), "stop_reason": stop_reason}
