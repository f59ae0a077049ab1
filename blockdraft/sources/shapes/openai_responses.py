"""OpenAI's Responses API, which Codex speaks, translated as SGLang does for a chat template."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from blockdraft.sources.content import text_of
from blockdraft.sources.fields import Fields, kind_of, object_in, objects_in
from blockdraft.sources.shapes.openai_chat import function_tool, tool_call, tool_result
from blockdraft.target.chat import Message, Refused

MODEL_ITEMS = ("reasoning", "function_call", "custom_tool_call")
RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
ITEMS = (*MODEL_ITEMS, *RESULT_ITEMS)
DEVELOPER_LABEL = "Developer instructions:\n"
# A custom tool takes free text. The model is shown a function of one string.
CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}
DELTA_KEYS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "content",
    "response.reasoning_text.delta": "content",
    "response.reasoning_summary_text.delta": "summary",
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


def is_item(fields: Fields) -> bool:
    """Whether this is an item other than a message. A turn's reasoning and calls are such."""
    return "role" not in fields and kind_of(fields) in ITEMS


def is_from_model(fields: Fields) -> bool:
    return fields.get("role") == "assistant" or kind_of(fields) in MODEL_ITEMS


def chat_messages(item: Fields) -> list[Fields]:
    kind = kind_of(item)
    call_id = item.get("call_id")
    if kind == "reasoning":
        reasoning = text_of(item.get("content") or item.get("summary") or "")
        return [{"role": "assistant", "reasoning": reasoning}] if reasoning else []
    if kind in RESULT_ITEMS:
        output = item.get("output", "")
        if isinstance(output, dict) and "content" in output:  # older versions of Codex
            output = output["content"]
        return [tool_result(call_id, "".join(text_of([part]) for part in parts_of(output)))]
    arguments = item.get("arguments")
    if kind == "custom_tool_call":
        arguments = {"input": item.get("input", "")}
    return [{"role": "assistant", "tool_calls": [tool_call(call_id, item.get("name"), arguments)]}]


def parts_of(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [text_of(content)]


def custom_tool(tool: Fields) -> Fields:
    descriptions = [text_of(tool["description"])] if tool.get("description") else []
    grammar = object_in(tool.get("format"))
    if kind_of(grammar) == "grammar":
        syntax = grammar.get("syntax", "lark")
        definition = grammar.get("definition", "")
        descriptions.append(f"The payload must conform to this {syntax} grammar:\n{definition}")
    function = {
        "name": tool.get("name"),
        "description": "\n\n".join(descriptions) or None,
        "parameters": CUSTOM_PARAMETERS,
        "strict": False,
    }
    return function_tool(function)


def with_one_system_turn(instructions: Any, items: list[Fields]) -> list[Fields]:
    """Many templates refuse or drop a system turn that is not the first."""
    texts = [text_of(instructions)] if instructions else []
    others = []
    for item in items:
        if item.get("role") not in ("system", "developer"):
            others.append(item)
            continue
        text = "\n\n".join(text_of([part]) for part in parts_of(item.get("content", "")))
        texts.append(DEVELOPER_LABEL + text if item["role"] == "developer" else text)
    if not texts:
        return others
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def join_turn(pieces: list[Message]) -> Message:
    """The reasoning, texts and calls of one turn, which this API lists apart."""
    turn: Message = {"role": "assistant", "content": ""}
    for key, separator in (("content", "\n\n"), ("reasoning_content", "\n")):
        if texts := [piece[key] for piece in pieces if piece.get(key)]:
            turn[key] = separator.join(texts)
    if calls := [call for piece in pieces for call in piece.get("tool_calls", [])]:
        turn["tool_calls"] = calls
    return turn


def join_turns(messages: list[Message]) -> Iterator[Message]:
    for role, run in groupby(messages, key=lambda message: message["role"]):
        pieces = list(run)
        if role == "assistant" and len(pieces) > 1:
            yield join_turn(pieces)
        else:
            yield from pieces


def is_event(fields: Fields) -> bool:
    return kind_of(fields).startswith("response.")


def join_events(events: list[Fields]) -> Fields:
    """A stream, as the response that it would have been."""
    response: Fields = {"status": "incomplete"}  # unless a last event says otherwise
    items: dict[str, Fields] = {}
    deltas: dict[tuple[str, str], list[str]] = defaultdict(list)
    finished = {}
    for position, event in enumerate(events):
        kind = kind_of(event)
        index = str(event.get("output_index", position))
        if kind in LAST_EVENTS:
            response = {"status": kind.removeprefix("response.")} | object_in(event.get("response"))
        elif kind == "response.output_item.added":
            items[index] = object_in(event.get("item"))
        elif kind == "response.output_item.done":
            finished[index] = items[index] = object_in(event.get("item"))
        elif kind in DELTA_KEYS:
            index = str(event.get("output_index", 0))
            deltas[index, DELTA_KEYS[kind]].append(text_of(event.get("delta", "")))
    if objects_in(response.get("output")):
        return response
    for (index, key), texts in deltas.items():
        if index in finished:
            continue
        if index not in items and key != "content":
            raise Refused("its stream lacks its first events")
        items.setdefault(index, {"role": "assistant"})[key] = "".join(texts)
    return response | {"output": list(items.values())}
