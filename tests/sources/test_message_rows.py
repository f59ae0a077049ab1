"""Files with one message in each row, and turns that are empty or come late."""

import json

import pytest

from blockdraft.config import ColumnSettings
from blockdraft.errors import InputError
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.example import Skips
from blockdraft.sources.reading import read_source

TWO_CHATS = "1,user,Q1\n1,assistant,A1\n2,user,Q2\n2,assistant,A2\n"


@pytest.fixture
def read(tmp_path):
    """The texts of each conversation in a table, or in a list of records."""

    def texts(content):
        is_table = isinstance(content, str)
        path = tmp_path / ("a.csv" if is_table else "a.jsonl")
        path.write_text(content if is_table else "\n".join(map(json.dumps, content)))
        found = read_source(str(path), ColumnSettings(), RequestStyle(), Skips())
        return [[message["content"] for message in each.messages] for each in found]

    return texts


def row(role, content, **others):
    return {"role": role, "content": content, **others}


@pytest.mark.parametrize("column", ["chat_id", "Conversation ID", "chatId", "dialog-id", "Session"])
def test_rows_are_grouped_by_any_usual_name_of_a_conversation(column, read):
    assert read(f"{column},Role,Content\n{TWO_CHATS}") == [["Q1", "A1"], ["Q2", "A2"]]


def test_text_beside_a_role_is_a_message(read):
    assert read(f"conversation_id,role,text\n{TWO_CHATS}") == [["Q1", "A1"], ["Q2", "A2"]]
    assert read("role,text,system\nuser,Q,S\n") == [["S", "Q"]]
    assert read("role,text,answer\nuser,Q,A\n") == [["Q", "A"]]


def test_an_unknown_id_that_repeats_is_refused(read):
    with pytest.raises(InputError, match=r"'ticket_id' may tell.*rename it to conversation_id"):
        read(f"ticket_id,role,content\n{TWO_CHATS}")


def test_ids_of_messages_speakers_and_the_whole_file_are_no_conversations(read):
    turns = [("user", "Q1"), ("assistant", "A1"), ("user", "Q2"), ("assistant", "A2")]
    rows = [row(role, text, id=text, author_id=role, app_id=7) for role, text in turns]
    assert read(rows) == [["Q1", "A1", "Q2", "A2"]]


@pytest.mark.parametrize(
    "backward",
    [
        [row("assistant", "A"), row("user", "Q"), row("system", "S")],
        [row("user", "Q2", ts=10), row("assistant", "A", ts=9), row("user", "Q", ts=8)],
        [row("user", "Q2", created_at="2025-01-02"), row("ai", "A", created_at="2025-01-01")],
    ],
)
def test_a_conversation_that_is_newest_first_is_skipped_aloud(backward, read, capsys):
    forward = [row("user", "Q", chat_id=2, ts=9), row("assistant", "A", chat_id=2, ts=10)]
    assert read([*(each | {"chat_id": 1} for each in backward), *forward]) == [["Q", "A"]]
    assert "newest first in 1 of 2 conversations" in capsys.readouterr().err


def test_every_spelling_of_a_role_keeps_its_place(read):
    rows = [row("human", "Q"), row("ai", "A"), row("function", "R"), row("assistant", None)]
    assert read([*rows, row("user", "Q2"), row("gpt", "A2")]) == [["Q", "A", "R", "", "Q2", "A2"]]


def test_rows_are_not_joined_across_an_unknown_role(read, capsys):
    rows = [row("user", "Q"), row("assistant", "A"), row("customer", "Q2"), row("assistant", "A2")]
    assert read(rows) == [["Q", "A"]]
    assert "line 3: it has the unknown role 'customer'" in capsys.readouterr().err


@pytest.mark.parametrize("table", ["role,content\nnurse,Q\n", "role,said\nuser,Q\n"])
def test_a_table_that_only_has_a_role_column_is_refused_with_its_columns(table, read):
    with pytest.raises(InputError, match="has no known prompt column; it has: role"):
        read(table)


@pytest.mark.parametrize(
    "empty",
    [row("assistant", None, region="eu"), {"role": "assistant", "timestamp": "2025-01-01"}],
)
def test_an_empty_turn_may_have_metadata(empty, read):
    turns = [row("user", "Q"), empty, row("user", "Q"), row("assistant", "A")]
    assert read([{"messages": turns}]) == [["Q", "", "Q", "A"]]


def test_codex_turns_do_not_see_later_instructions(read):
    items = [
        *(row("developer", "Read only"), row("user", "Q1"), row("assistant", "A1")),
        *(row("developer", "Write"), row("user", "Q2"), row("assistant", "A2")),
    ]
    lines = [{"type": "response_item", "payload": each | {"type": "message"}} for each in items]
    first, second = read(lines)
    assert first == ["Developer instructions:\nRead only", "Q1", "A1"]
    assert second[0].endswith("Write")
    assert second[1:] == ["Q1", "A1", "Q2", "A2"]
