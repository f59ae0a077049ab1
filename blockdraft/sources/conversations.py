"""A raw record, in any common shape, to a conversation of OpenAI-style messages."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.files import digest
from blockdraft.sources.content import text_of
from blockdraft.sources.example import Conversation, first_user_message
from blockdraft.sources.fields import (
    Fields,
    as_list,
    fields_of,
    first_object,
    has_any,
    normalize_name,
    object_in,
    objects_in,
    parse_if_literal,
)
from blockdraft.sources.files.text_files import is_too_deep, parse_if_json
from blockdraft.sources.logged_sampling import logged_sampling
from blockdraft.sources.messages import messages_of
from blockdraft.sources.records import TOO_DEEP
from blockdraft.sources.request_options import offered_tools, template_variables
from blockdraft.sources.responses import (
    CUT_SHORT,
    check_readable,
    check_succeeded,
    is_answer_turn,
    is_envelope,
    is_part_of_turn,
    is_response,
    is_stream,
    logged_answer,
    parse_response,
    stream_chunks,
)
from blockdraft.sources.shapes import gemini, openai_completions, openai_responses
from blockdraft.sources.shapes.envelopes import plain_record
from blockdraft.sources.shapes.message_lines import SESSION_COLUMNS
from blockdraft.sources.shapes.traces import request_body, turns_in
from blockdraft.target.chat import Message, Refused

LIST_COLUMNS = ("messages", "conversations", "conversation", "turns")
PROMPT_COLUMNS = (*LIST_COLUMNS, "prompt", "instruction", "question", "problem", "input", "text")
ANSWER_COLUMNS = ("completion", "response", "output", "answer")
REQUEST_COLUMNS = ("request", "body", "request_body")
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
ENDPOINT_COLUMNS = ("url", "path", "endpoint", "request_path", "request_url")
WITHOUT_TEXT = ("/embeddings", "/moderations", "/count_tokens", "/tokenize")
TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
TRACED_ANSWERS = ("output", "outputs", "response")  # the columns that `plain_record` translates
# Codex sends these as user messages before the task, the same in all sessions on a repository.
CODEX_CONTEXT = ("<environment_context>", "<user_instructions>", "# AGENTS.md instructions")


class NoPrompt(Refused):
    """The record has no column that is known to hold a prompt."""


def find_column(names: Iterable[str], asked: str | None, known: tuple[str, ...]) -> str | None:
    """The column that the user named, or else the first known one."""
    present = {normalize_name(name) for name in names}
    wanted = (normalize_name(asked),) if asked else known
    return next((name for name in wanted if name in present), None)


def nested_request(fields: Fields) -> Fields:
    values = (parse_if_json(fields[key]) for key in REQUEST_COLUMNS if key in fields)
    return next((fields_of(value) for value in values if isinstance(value, dict)), {})


def request_in(fields: Fields) -> Fields:
    """The body of a logged request. Empty for any other record."""
    request: Fields = {}
    while fields := nested_request(fields):  # an HTTP log nests the body in the request
        request |= fields
    return request | object_in(request.get("extra_body"))  # an argument of OpenAI's client


def follow_path(fields: Fields, path: list[str]) -> Any:
    *parents, last = map(normalize_name, path)
    for key in parents:
        fields = object_in(fields.get(key))
    return fields.get(last)


def value_at(fields: Fields, name: str) -> str | None:
    """A column or a dotted path, in the record or else in its metadata, as text."""
    for path in ([name], name.split("."), ["metadata", name]):
        value = follow_path(fields, path)
        if value not in (None, ""):
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return None


def parse_turns(prompt: Any, column: str) -> Any:
    """The list of turns that a table's cell holds as text. Any other prompt stays as it is."""
    if not isinstance(prompt, str):
        return prompt
    looks_like_turns = TURNS_AS_TEXT.match(prompt)
    if not looks_like_turns and column not in (*LIST_COLUMNS, "input"):
        return prompt
    parsed = parse_if_literal(prompt)
    if column not in LIST_COLUMNS:  # where other JSON is what the user asks about
        return turns_in(parsed) or prompt
    if isinstance(parsed, str) and looks_like_turns:
        raise Refused(f"its {column} are not valid JSON")
    if isinstance(parsed, dict):
        raise Refused(f"its {column} have an unknown shape")
    return parsed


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
    context = fields.get("context")
    if column in ("instruction", "question") and isinstance(context, str) and context.strip():
        text += "\n\n" + context
    return [*alpaca_history(fields), {"role": "user", "content": text}]


def responses_messages(items: list[Any], instructions: Any) -> list[Message]:
    return messages_of(openai_responses.with_one_system_turn(instructions, objects_in(items)))


def prompt_messages(fields: Fields, column: str, is_request: bool) -> list[Message]:
    prompt = parse_turns(fields[column], column)
    instructions = fields.get("instructions") if column == "input" else None  # the Responses API
    system = next((fields[key] for key in SYSTEM_COLUMNS if fields.get(key)), None)
    if not isinstance(prompt, list):
        messages = text_prompt_messages(prompt, fields, column)
    elif prompt and isinstance(prompt[0], dict):
        if column == "input" and (is_request or instructions or "type" in first_object(prompt)):
            messages = responses_messages(prompt, instructions)
        else:
            messages = messages_of(prompt)
    elif turns := turns_in(prompt):
        messages = messages_of(turns)
    elif not prompt or isinstance(prompt[0], int | float | list):  # nothing, or token ids
        raise Refused("its prompt is not text")
    else:
        # A list of questions. The later ones follow answers that the file does not hold.
        messages = text_prompt_messages(prompt[0], fields, column)

    system = system or instructions
    if system and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system)})
    return messages


def completion_messages(fields: Fields) -> list[Message]:
    prompt = fields["prompt"]
    if isinstance(prompt, list) and len(prompt) == 1:
        (prompt,) = prompt
    if not isinstance(prompt, str):
        raise Refused("its prompt is not text")
    return [{"role": "user", "content": prompt}]


def answer_column(fields: Fields, asked: str | None) -> str:
    return find_column(fields, asked, (*ANSWER_COLUMNS, "response_body")) or ""


def answer_value(fields: Fields, asked: str | None, is_log: bool, is_body: bool = False) -> Any:
    """The answer's column. JSON text in it is parsed only if a server has wrapped the answer.

    The surer it is that the record is a log, the less it takes. `is_body` is the surest sign: the
    record holds a request's body.
    """
    column = answer_column(fields, asked)
    answer = fields.get(column)
    parsed = parse_response(answer)
    if is_log or column == "response_body":
        check_readable(parsed)
        is_wrapped = is_response(parsed) or is_envelope(parsed) or is_stream(parsed)
        if column == "response_body" or is_wrapped or (is_body and is_part_of_turn(parsed)):
            return parsed
    # A prompt of turns goes with an answer of turns, as in TRL's datasets.
    is_turn = is_answer_turn(first_object(as_list(parsed)))
    if is_turn and turns_in(parse_if_literal(fields.get("prompt"))):
        return parsed
    is_known_stream = is_stream(parsed) and is_response(parsed)
    return parsed if is_known_stream or is_response(parse_if_json(answer)) else answer


def append_answer(messages: list[Message], answer: Message) -> None:
    if messages[-1]["role"] == "assistant":
        # The request prefilled the answer, or the log has appended it to the request already.
        prefill = messages.pop()["content"]
        answer["content"] = prefill + answer["content"].removeprefix(prefill)
    messages.append(answer)


def endpoint_of(fields: Fields) -> str:
    url = next((fields[key] for key in ENDPOINT_COLUMNS if key in fields), "")
    return str(url).partition("?")[0].rstrip("/")


def check_replayable(fields: Fields, is_request: bool) -> None:
    if endpoint_of(fields).endswith(WITHOUT_TEXT):
        raise Refused("it asks for no text")
    if fields.get("previous_response_id"):
        raise Refused("its history is on the server, under previous_response_id")
    stored = fields.get("conversation")
    stored = stored.get("id") if isinstance(stored, dict) else stored
    if "input" in fields and isinstance(stored, str) and stored.startswith("conv_"):
        raise Refused("its history is on the server, under conversation")
    if is_request and fields.get("chat_template"):
        raise Refused("it brings a chat template of its own")


def is_completion(fields: Fields, answer: Any, is_body: bool) -> bool:
    if turns_in(fields["prompt"]):
        return False
    response = (
        fields_of(answer) if isinstance(answer, dict) else first_object(stream_chunks(answer))
    )
    body = request_in(fields) if is_body else {}
    return openai_completions.is_completion(fields, endpoint_of(fields), response, body)


def is_inspected_completion(fields: Fields, messages: list[Message]) -> bool:
    """As `inspect --json` writes one."""
    roles = [message["role"] for message in messages]
    return fields.get("raw") is True and roles in (["user"], ["user", "assistant"])


def session_id(fields: Fields) -> str | None:
    if not has_any(fields, *SESSION_COLUMNS, "metadata"):
        return None
    for key in SESSION_COLUMNS:
        if value := value_at(fields, key):
            return value
    return None


def codex_session(fields: Fields, messages: list[Message], column: str) -> str | None:
    """What stands for the id of a session whose first user message is only Codex's context."""
    if not first_user_message(messages).startswith(CODEX_CONTEXT):
        return None
    # Codex sets this to its session's id. Other clients share one key among many sessions.
    if column == "input" and (key := value_at(fields, "prompt_cache_key")):
        return key
    opening = takewhile(lambda message: message["role"] != "assistant", messages)
    return "\n".join(message["content"] for message in opening if message["role"] == "user")


def unwrapped(record: Fields, columns: ColumnSettings) -> tuple[Fields, ColumnSettings]:
    """A record of any tool as a plain request or chat, and the columns that still apply to that."""
    named = normalize_name(columns.prompt_column or "input")
    if named in ("input", "messages"):
        plain = plain_record(record)
    elif body := request_body(record.get(named)):
        plain = {key: value for key, value in record.items() if key != named} | {"request": body}
    else:
        plain = None
    if plain is None:
        return record, columns
    own_answer = find_column(record, columns.answer_column, ())
    if own_answer and own_answer not in TRACED_ANSWERS:
        plain = {own_answer: record[own_answer]} | plain
    answer = find_column(plain, columns.answer_column, ())
    return fields_of(plain), replace(columns, prompt_column=None, answer_column=answer)


def add_logged_answer(messages: list[Message], answer: Any, fields: Fields) -> bool:
    """Returns whether the answer was cut short."""
    message, cut = logged_answer(answer)
    if fields.get("echo") is True:  # the server has put the prompt's end before the answer
        message["content"] = message["content"].removeprefix(messages[-1]["content"])
    append_answer(messages, message)
    return cut


def conversation_of(
    record: Any, where: str, columns: ColumnSettings, group_by: str | None = None
) -> Conversation:
    """Raises `Refused` with the reason if the record cannot be used."""
    if is_too_deep(record):
        raise Refused(TOO_DEEP)
    if isinstance(record, str | list):
        record = {columns.prompt_column or "prompt": record}
    logged = fields_of(record)
    outer, columns = unwrapped(logged, columns)
    request = request_in(outer)
    fields = outer | request
    if gemini.is_request(fields):
        fields |= fields_of(gemini.chat_request(fields))
    column = find_column(fields, columns.prompt_column, PROMPT_COLUMNS)
    if column is None:
        raise NoPrompt("it has no prompt")
    if column == "input":
        fields[column] = parse_turns(fields[column], column)
    is_log = bool(request) or column == "messages" or bool(turns_in(fields.get("input")))
    answer = answer_value(fields, columns.answer_column, is_log, is_body=bool(request))
    is_request = bool(request) or is_response(answer)
    # Only a log's status counts. In a dataset, an `error` may be what the prompt asks about.
    if is_request or column == "messages" or has_any(outer, "status_code", "response"):
        check_succeeded(outer)
    check_replayable(fields, is_request)

    is_raw = column == "prompt" and is_completion(fields, answer, is_body=bool(request))
    if is_raw:
        messages = completion_messages(fields)
    else:
        messages = prompt_messages(fields, column, is_request)
        is_raw = is_inspected_completion(fields, messages)
    suffix = openai_completions.suffix_of(fields) if is_raw else None
    opening = first_user_message(messages)
    if not opening.strip():
        raise Refused("its prompt is empty")
    cut = normalize_name(outer.get("finish_reason")) in CUT_SHORT
    has_answer = answer not in (None, "", [])
    if has_answer and (is_request or messages[-1]["role"] != "assistant"):
        cut = add_logged_answer(messages, answer, fields) or cut
    elif fields.get("continue_final_message") is True and messages[-1]["role"] == "assistant":
        cut = True  # only the start of the answer is known
    session = session_id(fields)
    if not session and (is_request or column == "input"):
        session = codex_session(fields, messages, column)
    return Conversation(
        messages=messages,
        where=where,
        # Logs repeat a session's history in each request, so its opening can stand for its id.
        group=digest(session or opening),
        tools=offered_tools(fields),
        cut=cut,
        variables=template_variables(fields),
        is_request=is_request,
        label=group_by and (value_at(fields, group_by) or value_at(logged, group_by)),
        sampling=logged_sampling(fields),
        is_completion=is_raw,
        suffix=suffix,
    )
