"""A raw record, in any common shape, to a conversation of OpenAI-style messages."""

import json
from contextlib import suppress
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.data.example import Conversation
from blockdraft.files import digest
from blockdraft.model.chat import Message, Refused

PROMPT_COLUMNS = (
    *("messages", "conversations", "conversation", "turns"),
    *("prompt", "instruction", "question", "problem", "input", "text"),
)
ANSWER_COLUMNS = ("completion", "response", "output", "answer")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function": "tool"},
}
MESSAGE_EXTRAS = ("name", "tool_call_id", "reasoning_content")


class NoPrompt(Refused):
    """The record has no column that is known to hold a prompt."""


def plain(name: object) -> str:
    return str(name).strip().lower()


def columns_of(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise Refused("an object was expected")
    return {plain(key): value for key, value in record.items() if value is not None}


def find(names: Any, asked: str | None, known: tuple[str, ...]) -> str | None:
    """The column that the user named, or else the first known one."""
    present = {plain(name) for name in names}
    return next((name for name in ([plain(asked)] if asked else known) if name in present), None)


def text_of(content: Any) -> str:
    if isinstance(content, list):
        parts = [{"text": part} if isinstance(part, str) else columns_of(part) for part in content]
        if all(isinstance(part.get("text"), str) for part in parts):
            return "\n".join(part["text"] for part in parts)
    elif isinstance(content, str | int | float):
        return str(content)
    raise Refused("its content is not text")


def tool_call_of(call: Any) -> Any:
    """Logs hold a call's arguments as a JSON string. Servers parse it before the template."""
    with suppress(KeyError, TypeError, ValueError):
        arguments = json.loads(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call


def message_of(record: Any) -> Message:
    fields = columns_of(record)
    role = plain(fields.get("role", fields.get("from")))
    if role not in ROLES:
        raise Refused(f"it has the unknown role {role!r:.40}")
    message: Message = {
        "role": ROLES[role],
        "content": text_of(fields.get("content", fields.get("value", ""))),
        **{key: text_of(fields[key]) for key in MESSAGE_EXTRAS if key in fields},
    }
    if isinstance(calls := fields.get("tool_calls"), list) and calls:
        message["tool_calls"] = [tool_call_of(call) for call in calls]
    return message


def logged_answer(response: dict[str, Any]) -> tuple[Message, bool]:
    """The answer in an OpenAI response, and whether it hit the token limit."""
    choices = columns_of(response.get("body", response)).get("choices")
    if not isinstance(choices, list) or not choices:
        raise Refused("the request failed")
    choice = columns_of(choices[0])
    message = columns_of(choice.get("message", {"content": choice.get("text")}))
    return message_of({**message, "role": "assistant"}), choice.get("finish_reason") == "length"


def conversation_of(record: Any, where: str, columns: ColumnSettings) -> Conversation:
    if isinstance(record, str | list):
        record = {columns.prompt_column or "prompt": record}
    outer = columns_of(record)
    nested = (outer[key] for key in ("request", "body") if isinstance(outer.get(key), dict))
    fields = outer | columns_of(next(nested, {}))
    column = find(fields, columns.prompt_column, PROMPT_COLUMNS)
    if column is None:
        raise NoPrompt("it has no prompt")

    prompt = fields[column]
    if column in PROMPT_COLUMNS[:4] and isinstance(prompt, str):
        with suppress(ValueError):  # a table holds a list as JSON text
            prompt = json.loads(prompt)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        messages = [message_of(message) for message in prompt]
    else:
        # Later turns follow answers that the file does not hold.
        text = text_of(prompt[0] if isinstance(prompt, list) and prompt else prompt)
        if column == "instruction" and fields.get("input"):
            text += "\n\n" + text_of(fields["input"])
        messages = [{"role": "user", "content": text}]
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(fields["system"])})
    opening = next((m["content"] for m in messages if m["role"] == "user"), "")
    if not opening.strip():
        raise Refused("its prompt is empty")

    answer, cut = fields.get(find(fields, columns.answer_column, ANSWER_COLUMNS) or "", ""), False
    if messages[-1]["role"] != "assistant" and answer not in ("", []):
        if isinstance(answer, dict):
            message, cut = logged_answer(columns_of(answer))
        elif isinstance(answer, list) and isinstance(answer[0], dict):
            message = message_of(answer[0])
        else:
            message = {"role": "assistant", "content": text_of(answer)}
        messages.append(message)
    tools = fields.get("tools")
    # Logs repeat a session's history in each request, so its opening identifies the session.
    return Conversation(
        messages, where, digest(opening), tools if isinstance(tools, list) and tools else None, cut
    )
