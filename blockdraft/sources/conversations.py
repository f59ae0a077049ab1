"""A raw record, in any common shape, to a conversation of OpenAI-style messages."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.files import digest
from blockdraft.sources.example import Conversation, first_user_message
from blockdraft.sources.logged_sampling import logged_sampling
from blockdraft.sources.messages import (
    Fields,
    fields_of,
    has_any,
    messages_of,
    normalize_name,
    text_of,
    tools_of,
)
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


def find_column(names: Iterable[str], asked: str | None, known: tuple[str, ...]) -> str | None:
    """The column that the user named, or else the first known one."""
    present = {normalize_name(name) for name in names}
    wanted = (normalize_name(asked),) if asked else known
    return next((name for name in wanted if name in present), None)


def request_in(fields: Fields) -> Fields:
    """The body of a logged request. Empty for any other record."""
    for key in REQUEST_COLUMNS:
        value = parse_if_json(fields.get(key))
        if isinstance(value, dict):
            request = fields_of(value)
            return request | request_in(request)  # an HTTP log nests the body in the request
    return {}


def follow_path(value: Any, path: list[str]) -> Any:
    for key in path:
        value = parse_if_json(value)
        if not isinstance(value, dict):
            return None
        value = fields_of(value).get(normalize_name(key))
    return value


def value_at(fields: Fields, name: str) -> str | None:
    """A column or a dotted path, in the record or else in its metadata, as text."""
    for path in ([name], name.split("."), ["metadata", name]):
        value = follow_path(fields, path)
        if value not in (None, ""):
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return None


def parse_if_python_list(text: str) -> Any:
    """pandas writes a list to a CSV file as Python prints it. Other text stays as it is."""
    if not text.startswith(("[{", "['")) or len(text) >= MAX_LITERAL:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return as_json(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def parse_turns(prompt: Any, column: str) -> Any:
    """The list of turns that a table's cell holds as text. Any other prompt stays as it is."""
    if not isinstance(prompt, str):
        return prompt
    looks_like_turns = TURNS_AS_TEXT.match(prompt)
    if not looks_like_turns and column not in LIST_COLUMNS:
        return prompt
    parsed = parse_if_json(prompt)
    if isinstance(parsed, str):
        parsed = parse_if_python_list(parsed)
    if isinstance(parsed, str) and looks_like_turns and column in LIST_COLUMNS:
        raise Refused(f"its {column} are not valid JSON")
    return parsed if isinstance(parsed, list) else prompt


def alpaca_history(fields: Fields) -> list[Message]:
    """Alpaca's `history`: pairs of a question and its answer."""
    pairs = parse_if_json(fields.get("history"))
    if not isinstance(pairs, list):
        return []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return []
    messages = []
    for question, answer in pairs:
        messages.append({"role": "user", "content": text_of(question)})
        messages.append({"role": "assistant", "content": text_of(answer)})
    return messages


def text_prompt_messages(prompt: Any, fields: Fields, column: str) -> list[Message]:
    text = text_of(prompt)
    if column == "instruction" and fields.get("input"):
        text += "\n\n" + text_of(fields["input"])
    return [*alpaca_history(fields), {"role": "user", "content": text}]


def prompt_messages(fields: Fields, column: str) -> list[Message]:
    prompt = parse_turns(fields[column], column)
    if not isinstance(prompt, list):
        messages = text_prompt_messages(prompt, fields, column)
    elif prompt and isinstance(prompt[0], dict):
        messages = messages_of(prompt)
    elif not prompt or isinstance(prompt[0], int | float | list):  # nothing, or token ids
        raise Refused("its prompt is not text")
    else:
        # A list of questions. The later ones follow answers that the file does not hold.
        messages = text_prompt_messages(prompt[0], fields, column)

    system = fields.get("system")
    if not system and column == "input":  # the Responses API
        system = fields.get("instructions")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system)})
    return messages


def answer_value(fields: Fields, asked: str | None) -> Any:
    """The answer's column. JSON text in it is parsed only if it is a server's response."""
    column = find_column(fields, asked, (*ANSWER_COLUMNS, "response_body"))
    answer = fields.get(column or "")
    parsed = parse_if_json(answer)
    return parsed if is_response(parsed) else answer


def append_answer(messages: list[Message], answer: Message) -> None:
    if messages[-1]["role"] == "assistant":
        # The request prefilled the answer, or the log has appended it to the request already.
        prefill = messages.pop()["content"]
        answer["content"] = prefill + answer["content"].removeprefix(prefill)
    messages.append(answer)


def check_replayable(fields: Fields) -> None:
    endpoint = str(fields.get("url", fields.get("path")))
    if endpoint.endswith(("/embeddings", "/moderations")):
        raise Refused("it asks for no text")
    if fields.get("previous_response_id"):
        raise Refused("its history is on the server, under previous_response_id")


def session_id(fields: Fields) -> str | None:
    for key in SESSION_COLUMNS:
        if value := value_at(fields, key):
            return value
    return None


def template_variables(fields: Fields) -> dict[str, Any] | None:
    variables = parse_if_json(fields.get("chat_template_kwargs"))
    return variables if isinstance(variables, dict) and variables else None


def conversation_of(
    record: Any, where: str, columns: ColumnSettings, group_by: str | None = None
) -> Conversation:
    """Raises `Refused` with the reason if the record cannot be used."""
    if is_too_deep(record):
        raise Refused(TOO_DEEP)
    if isinstance(record, str | list):
        record = {columns.prompt_column or "prompt": record}
    outer = fields_of(record)
    request = request_in(outer)
    fields = outer | request
    answer = answer_value(fields, columns.answer_column)
    is_request = bool(request) or is_response(answer)
    column = find_column(fields, columns.prompt_column, PROMPT_COLUMNS)
    if column is None:
        raise NoPrompt("it has no prompt")
    # Only a log's status counts. In a dataset, an `error` may be what the prompt asks about.
    if is_request or column == "messages" or has_any(outer, "status_code", "response"):
        check_succeeded(outer)
    check_replayable(fields)

    messages = prompt_messages(fields, column)
    opening = first_user_message(messages)
    if not opening.strip():
        raise Refused("its prompt is empty")
    cut = normalize_name(outer.get("finish_reason")) in CUT_SHORT
    has_answer = answer not in (None, "", [])
    if has_answer and (is_request or messages[-1]["role"] != "assistant"):
        logged = logged_answer(answer)
        append_answer(messages, logged.message)
        cut = cut or logged.cut
    # Logs repeat a session's history in each request, so its opening can stand for its id.
    session = session_id(fields) or opening
    return Conversation(
        messages=messages,
        where=where,
        group=digest(session),
        tools=tools_of(fields),
        cut=cut,
        variables=template_variables(fields),
        is_request=is_request,
        label=group_by and value_at(fields, group_by),
        sampling=logged_sampling(fields),
    )
