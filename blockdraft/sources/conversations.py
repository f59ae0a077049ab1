"""A raw record, in any common shape, to a conversation of OpenAI-style messages."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.files import digest
from blockdraft.sources.example import Conversation
from blockdraft.sources.messages import Fields, columns_of, messages_of, plain, text_of, tools_of
from blockdraft.sources.records import TOO_DEEP, as_json
from blockdraft.sources.responses import CUT_SHORT, check_succeeded, is_response, logged_answer
from blockdraft.sources.text_files import is_too_deep, parse_if_json
from blockdraft.target.chat import Message, Refused

LIST_COLUMNS = ("messages", "conversations", "conversation", "turns")
PROMPT_COLUMNS = (*LIST_COLUMNS, "prompt", "instruction", "question", "problem", "input", "text")
ANSWER_COLUMNS = ("completion", "response", "output", "answer")
REQUEST_COLUMNS = ("request", "body", "request_body")
SESSION_COLUMNS = ("session_id", "conversation_id", "thread_id")
TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
MAX_LITERAL = 2**20  # characters; Python's parser is slow


class NoPrompt(Refused):
    """The record has no column that is known to hold a prompt."""


def find(names: Any, asked: str | None, known: tuple[str, ...]) -> str | None:
    """The column that the user named, or else the first known one."""
    present = {plain(name) for name in names}
    return next((name for name in ([plain(asked)] if asked else known) if name in present), None)


def request_in(fields: Fields) -> Fields:
    """The body of a logged request, or nothing."""
    nested = (parse_if_json(fields.get(key)) for key in REQUEST_COLUMNS)
    request = columns_of(next((each for each in nested if isinstance(each, dict)), {}))
    return request and request | request_in(request)


def value_at(fields: Fields, name: str) -> str | None:
    """A column or a dotted path, in the record or else in its metadata."""
    paths = [name], name.split("."), ["metadata", name]
    for path in paths:
        value: Any = fields
        for key in path:
            value = parse_if_json(value)
            value = columns_of(value).get(plain(key)) if isinstance(value, dict) else None
        if value not in (None, ""):
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return None


def turns_in(prompt: Any, column: str) -> Any:
    """A table holds a list as JSON text, or as Python prints it."""
    is_turns = isinstance(prompt, str) and TURNS_AS_TEXT.match(prompt)
    if not is_turns and column not in LIST_COLUMNS:
        return prompt
    found = parse_if_json(prompt)
    if isinstance(found, str) and found.startswith(("[{", "['")) and len(found) < MAX_LITERAL:
        unreadable = ValueError, SyntaxError, TypeError, RecursionError, MemoryError
        with suppress(*unreadable), warnings.catch_warnings(action="ignore"):
            found = as_json(ast.literal_eval(found))
    if isinstance(found, str) and is_turns and column in LIST_COLUMNS:
        raise Refused(f"its {column} are not valid JSON")
    return found if isinstance(found, list) else prompt


def prompt_of(fields: Fields, column: str) -> list[Message]:
    prompt = turns_in(fields[column], column)
    first = prompt[0] if isinstance(prompt, list) and prompt else prompt
    if isinstance(prompt, list) and isinstance(first, int | float | list):
        raise Refused("its prompt is not text")
    if isinstance(prompt, list) and isinstance(first, dict):
        messages = messages_of(prompt)
    else:
        text = text_of(first)  # later turns follow answers that the file does not hold
        if column == "instruction" and fields.get("input"):
            text += "\n\n" + text_of(fields["input"])
        messages = [*earlier_turns(fields), {"role": "user", "content": text}]
    system = fields.get("system") or (column == "input" and fields.get("instructions"))
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system)})
    return messages


def earlier_turns(fields: Fields) -> list[Message]:
    """Alpaca's `history`: pairs of a question and its answer."""
    pairs = parse_if_json(fields.get("history"))
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return []
    roles = "user", "assistant"
    return [{"role": roles[n], "content": text_of(pair[n])} for pair in pairs for n in (0, 1)]


def conversation_of(
    record: Any, where: str, columns: ColumnSettings, group_by: str | None = None
) -> Conversation:
    if is_too_deep(record):
        raise Refused(TOO_DEEP)
    if isinstance(record, str | list):
        record = {columns.prompt_column or "prompt": record}
    outer = columns_of(record)
    request = request_in(outer)
    fields = outer | request
    answer = fields.get(
        find(fields, columns.answer_column, (*ANSWER_COLUMNS, "response_body")) or ""
    )
    answer = parse_if_json(answer) if is_response(parse_if_json(answer)) else answer
    is_request = bool(request) or is_response(answer)
    column = find(fields, columns.prompt_column, PROMPT_COLUMNS)
    if column is None:
        raise NoPrompt("it has no prompt")
    # In a dataset, a column of errors may be the subject of its prompts.
    if is_request or column == "messages" or {"status_code", "response"} & set(outer):
        check_succeeded(outer)
    if str(fields.get("url", fields.get("path"))).endswith(("/embeddings", "/moderations")):
        raise Refused("it asks for no text")
    if fields.get("previous_response_id"):
        raise Refused("its history is on the server, under previous_response_id")

    messages, cut = prompt_of(fields, column), False
    opening = next((m["content"] for m in messages if m["role"] == "user"), "")
    if not opening.strip():
        raise Refused("its prompt is empty")
    if answer not in (None, "", []) and (is_request or messages[-1]["role"] != "assistant"):
        message, cut = logged_answer(answer)
        if messages[-1]["role"] == "assistant":  # the request began the answer, or the log ends it
            begun = messages.pop()["content"]
            message["content"] = begun + message["content"].removeprefix(begun)
        messages.append(message)
    cut |= plain(outer.get("finish_reason")) in CUT_SHORT
    # Logs repeat a session's history in each request, so its opening can stand for its name.
    session = next(filter(None, (value_at(fields, key) for key in SESSION_COLUMNS)), opening)
    variables = parse_if_json(fields.get("chat_template_kwargs"))
    return Conversation(
        messages,
        where,
        digest(session),
        tools_of(fields),
        cut,
        variables if isinstance(variables, dict) and variables else None,
        is_request,
        group_by and value_at(fields, group_by),
    )
