"""One message in each record, as in the api_conversation_history.json of Cline and Roo Code."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

from blockdraft.sources.fields import Fields, has_any, kind_of, normalize_name, only
from blockdraft.sources.messages import CONTENT_KEYS, ROLES
from blockdraft.sources.shapes import openai_responses
from blockdraft.sources.shapes.transcripts import Line, Transcript
from blockdraft.target.chat import Refused

SESSION_COLUMNS = ("session_id", "conversation_id", "thread_id")
SESSION_NAME = re.compile(r"(session|conversation|convo?|thread|chat|dialog(ue)?)[ _-]?((uu)?id)?")
TIME_NAME = re.compile(r"(created|sent)([ _-]?at)?|(create[ _-]?|date)?time|timestamp|date|ts")
BODY_KEYS = ("content", "parts", "tool_calls")


def role_of(fields: Fields) -> str:
    role = normalize_name(fields.get("role"))
    return ROLES.get(role, role)


def has_known_role(fields: Fields) -> bool:
    return role_of(fields) in ROLES


def is_line(fields: Fields) -> bool:
    """Also with an unknown role or no content, or the rest would be joined across the hole."""
    if "role" not in fields:
        return openai_responses.is_item(fields)
    if has_any(fields, *BODY_KEYS):
        return True
    return has_known_role(fields) and not isinstance(fields.get("message"), dict)


def is_readable(fields: Fields) -> bool:
    is_message = has_known_role(fields) and has_any(fields, *BODY_KEYS, *CONTENT_KEYS)
    return is_message or openai_responses.is_item(fields)


def is_for_display(fields: Fields) -> bool:
    """Cline's ui_messages.json lies beside the history, and its `text` is no prompt."""
    return kind_of(fields) in ("say", "ask") and "ts" in fields


def conversations_in(lines: list[Line]) -> Iterator[list[Line]]:
    turns: list[Line] = []
    opens_with_system = role_of(lines[0].fields) == "system"
    for line in lines:
        role = role_of(line.fields)
        # Roo Code starts afresh from a summary when it condenses the history.
        is_summary = role == "user" and line.fields.get("issummary")
        is_next_chat = opens_with_system and role == "system"
        if (is_summary or is_next_chat) and turns and role_of(turns[-1].fields) != "system":
            yield turns
            turns = []
        turns.append(line)
    yield turns


@lru_cache(maxsize=1024)
def names_session(column: str) -> bool:
    return SESSION_NAME.fullmatch(column) is not None


def session_of(fields: Fields) -> Fields:
    return {column: fields[column] for column in sorted(filter(names_session, fields))}


def session_settings(fields: Fields) -> Fields:
    """The session's id, under a name that a record of a whole conversation may have."""
    if known := only(fields, *SESSION_COLUMNS):
        return known
    ids = list(session_of(fields).values())
    return {"session_id": ids[0]} if ids else {}


def check_one_conversation(turns: list[Line]) -> None:
    """An id that a question shares with an answer, and that changes, may name conversations."""
    spoken = [line.fields for line in turns if role_of(line.fields) in ("user", "assistant")]
    if not spoken or session_of(spoken[0]):
        return
    for column in spoken[0]:
        if not column.endswith("id"):
            continue
        roles = defaultdict(set)
        for fields in spoken:
            if fields.get(column, "") != "":
                roles[str(fields[column])].add(role_of(fields))
        if len(roles) > 1 and any(len(each) > 1 for each in roles.values()):
            raise Refused(
                f"its column {column!r:.40} may tell conversations apart (rename it to "
                "conversation_id if so, or else remove it)"
            )


def time_of(fields: Fields) -> float | None:
    text = str(next((fields[column] for column in fields if TIME_NAME.fullmatch(column)), ""))
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return None


def is_newest_first(turns: list[Line]) -> bool:
    spoken = [line.fields for line in turns if role_of(line.fields) in ("user", "assistant")]
    if not spoken:
        return False
    if role_of(spoken[0]) == "assistant" and role_of(spoken[-1]) == "user":
        return True
    first = time_of(spoken[0])
    last = time_of(spoken[-1])
    return first is not None and last is not None and first > last


def transcripts(lines: list[Line]) -> Iterator[Transcript]:
    if not any(is_readable(line.fields) for line in lines):
        return
    if all(role_of(line.fields) == "user" for line in lines):  # a list of questions
        if any(has_any(line.fields, *BODY_KEYS) for line in lines):
            yield from (Transcript([line]) for line in lines)
        return
    sessions = defaultdict(list)
    for line in lines:
        sessions[str(session_of(line.fields))].append(line)
    conversations = [turns for each in sessions.values() for turns in conversations_in(each)]
    for turns in conversations:
        check_one_conversation(turns)
    backward = []
    for turns in conversations:
        if is_newest_first(turns):
            backward.append(turns[0].where)
        else:
            yield Transcript(turns, session_settings(turns[0].fields))
    if backward:  # last, since a refusal ends the file
        raise Refused(
            f"the order seems to be newest first in {len(backward):,} of {len(conversations):,} "
            f"conversations, as from {backward[0]} (sort the rows by time)"
        )
