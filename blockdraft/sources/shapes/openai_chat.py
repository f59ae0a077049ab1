"""OpenAI's chat API, whose spelling all other shapes are translated into, and its streams."""

import json
from collections import defaultdict
from typing import Any

from blockdraft.sources.content import REASONING_KEYS, text_of
from blockdraft.sources.fields import Fields, fields_of, objects_in

LOST_STREAM = "length"  # the finish reason of a stream that never gives one


def tool_call(call_id: Any, name: Any, arguments: Any) -> Fields:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: Any, content: Any) -> Fields:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def function_tool(function: Fields) -> Fields:
    return {"type": "function", "function": function}


def result_text(result: Any) -> str:
    """Where an API lets a tool return any JSON value, a chat message holds its text."""
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def joined(pieces: dict[str, list[str]]) -> Fields:
    return {key: "".join(texts) for key, texts in pieces.items()}


def join_call_deltas(deltas: list[Fields]) -> Fields:
    pieces = defaultdict(list)
    for delta in deltas:
        for key, text in fields_of(delta.get("function", {})).items():
            pieces[key].append(text_of(text))
    return {"id": deltas[0].get("id"), "type": "function", "function": joined(pieces)}


def join_chunks(chunks: list[Fields]) -> Fields:
    """A stream's first choice, as a response that was not streamed would hold it."""
    pieces: dict[str, list[str]] = {key: [] for key in ("content", *REASONING_KEYS)}
    call_deltas = defaultdict(list)  # the pieces of one tool call share an index
    ending: Fields = {"finish_reason": LOST_STREAM}
    for chunk in chunks:
        for choice in objects_in(chunk.get("choices")):
            if choice.get("index"):  # a further sample of a request with n > 1
                continue
            if "finish_reason" in choice:
                ending = choice
            delta = fields_of(choice.get("delta", {"content": choice.get("text")}))
            for key, texts in pieces.items():
                texts.append(text_of(delta.get(key, "")))
            for call_delta in objects_in(delta.get("tool_calls")):
                call_deltas[str(call_delta.get("index"))].append(call_delta)
    calls = [join_call_deltas(deltas) for deltas in call_deltas.values()]
    return ending | {"message": joined(pieces) | {"tool_calls": calls}}
