"""Each turn once, although an agent's log repeats the whole history in every request.

A turn belongs to the request that asked for it, which has its true tools and system turn. Its
copies in later requests may differ in those, and lack its reasoning.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby

from blockdraft.files import digest
from blockdraft.sources.example import Conversation, Example
from blockdraft.target.chat import Message

SYSTEM = ("system", "developer")
TABLES = """
    CREATE TABLE conversations (body TEXT);
    CREATE TABLE own (mark TEXT, conversation, turn);
    CREATE TABLE copies (name TEXT PRIMARY KEY, mark, unanswered, rank, conversation, turn);
    CREATE INDEX own_marks ON own (mark);
"""
# Where a turn's own request is not in the log, the next one after it stands in.
ADD_COPY = """
    INSERT INTO copies VALUES (:name, :mark, :unanswered, :rank, :conversation, :turn)
    ON CONFLICT (name) DO UPDATE
    SET unanswered = :unanswered, rank = :rank, conversation = :conversation, turn = :turn
    WHERE :rank < rank
"""
KEPT = """
    SELECT conversation, turn FROM own UNION ALL SELECT conversation, turn FROM copies
    WHERE NOT EXISTS (SELECT 1 FROM own WHERE own.mark IN (copies.mark, copies.unanswered))
    ORDER BY 1, 2
"""


def essence(message: Message) -> str:
    """What a client keeps of a message when it sends it again."""
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return digest(message["role"], message["content"].rpartition("</think>")[2].strip(), functions)


def is_logged(conversation: Conversation) -> bool:
    """A request, or a record that names its session."""
    opening = next(m["content"] for m in conversation.messages if m["role"] == "user")
    return conversation.is_request or conversation.group != digest(opening)


def marks_of(conversation: Conversation) -> dict[int, tuple[str, str]]:
    """For each place, a name for the turn there, and one for the request that it answers."""
    marks, history, previous, loosely = {}, conversation.group, "", is_logged(conversation)
    seen: Counter[tuple[str, str]] = Counter()
    for place, message in enumerate(conversation.messages):
        if message["role"] not in SYSTEM:
            said = essence(message)
            seen[previous, said] += 1
            # In a log only the message before it counts, since agents shorten or drop older ones.
            before = (conversation.group, previous, seen[previous, said]) if loosely else history
            marks[place] = digest(before, said), history
            history, previous = digest(history, said), said
    return marks | {len(conversation.messages): (history, history)}


class Turns:
    """They wait in an SQLite store, so memory does not grow with the data."""

    def __init__(
        self, store: sqlite3.Connection, conversations: Iterable[Conversation], answered: bool
    ) -> None:
        """With `answered`, turns that await their answer are left out."""
        self.store, self.count, self.unanswered = store, 0, 0
        store.executescript(TABLES)
        for conversation in conversations:
            self._add(conversation, answered)

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        """In the order of reading, each with the row of its conversation."""
        for row, turns in groupby(self.store.execute(KEPT), key=lambda found: found[0]):
            conversation = self.conversation(row)
            yield from ((row, Example(conversation, turn)) for _, turn in turns)

    def conversation(self, row: int) -> Conversation:
        query = "SELECT body FROM conversations WHERE rowid = ?"
        return Conversation(**json.loads(self.store.execute(query, [row]).fetchone()[0]))

    def _add(self, conversation: Conversation, answered: bool) -> None:
        examples, marks = conversation.examples(), marks_of(conversation)
        body = json.dumps(vars(conversation))
        row = self.store.execute("INSERT INTO conversations VALUES (?)", [body]).lastrowid
        # Shorter conversations come first, and the order of reading decides nothing.
        rank = f"{len(conversation.messages):09d}{examples[-1].key(True)}" if examples[1:] else ""
        # Chats of a dataset may differ in nothing but their system turns or tools.
        systems = [message for message in conversation.messages if message["role"] in SYSTEM]
        setting = "" if is_logged(conversation) else digest(systems, conversation.tools)
        for example in examples:
            mark, unanswered = marks[example.turn]
            if answered and example.answer is None:
                self.unanswered += 1
                continue
            self.count += 1
            if example is examples[-1]:
                self.store.execute("INSERT INTO own VALUES (?, ?, ?)", (mark, row, example.turn))
            else:
                values = {
                    "name": mark + setting,
                    "mark": mark,
                    "unanswered": unanswered,
                    "rank": rank,
                }
                self.store.execute(ADD_COPY, values | {"conversation": row, "turn": example.turn})
