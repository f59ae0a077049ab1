"""One message in each record, as in the api_conversation_history.json of Cline and Roo Code."""

from collections import defaultdict
from collections.abc import Iterator

from blockdraft.sources.fields import Fields, has_any, kind_of, normalize_name, only
from blockdraft.sources.shapes import openai_responses
from blockdraft.sources.shapes.transcripts import Line, Transcript

SESSION_COLUMNS = ("session_id", "conversation_id", "thread_id")
ROLES = ("system", "developer", "user", "assistant", "model", "tool", "exit")


def role_of(fields: Fields) -> str:
    return normalize_name(fields.get("role"))


def is_line(fields: Fields) -> bool:
    if role_of(fields) in ROLES:
        return has_any(fields, "content", "parts", "tool_calls")
    return openai_responses.is_item(fields)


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


def transcripts(lines: list[Line]) -> Iterator[Transcript]:
    if all(role_of(line.fields) == "user" for line in lines):  # a list of questions
        for line in lines:
            yield Transcript([line])
        return
    sessions = defaultdict(list)
    for line in lines:
        sessions[str(only(line.fields, *SESSION_COLUMNS))].append(line)
    for session in sessions.values():
        for turns in conversations_in(session):
            yield Transcript(turns, only(turns[0].fields, *SESSION_COLUMNS))
