"""Count each turn once, although an agent's log repeats the whole history in every request.

The last turn of a conversation is an *original*: its record has the tools and the system message
that it was generated with. Earlier turns are *copies*, which may differ in those and lack the
reasoning. Every original is kept, and one copy of each turn whose original is not in the log.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from blockdraft.files import digest
from blockdraft.sources.example import Conversation, Example, first_user_message
from blockdraft.target.chat import Message

SYSTEM_ROLES = ("system", "developer")
CREATE_TABLES = """
    CREATE TABLE conversations (body TEXT);
    CREATE TABLE originals (turn_id TEXT, history_id, conversation, turn);
    CREATE TABLE copies (key TEXT PRIMARY KEY, turn_id, history_id, rank, conversation, turn);
    CREATE INDEX originals_by_id ON originals (turn_id);
"""
ADD_ORIGINAL = "INSERT INTO originals VALUES (?, ?, ?, ?)"
ADD_COPY = """
    INSERT INTO copies VALUES (:key, :turn_id, :history_id, :rank, :conversation, :turn)
    ON CONFLICT (key) DO UPDATE
    SET history_id = :history_id, rank = :rank, conversation = :conversation, turn = :turn
    WHERE :rank < rank
"""
# A request that was logged without its response is an original too, known by its history alone.
SELECT_KEPT = """
    SELECT conversation, turn, turn_id, history_id FROM originals
    UNION ALL
    SELECT conversation, turn, turn_id, history_id FROM copies WHERE NOT EXISTS (
        SELECT 1 FROM originals WHERE originals.turn_id IN (copies.turn_id, copies.history_id)
    )
    ORDER BY conversation, turn
"""


class TurnIds(NamedTuple):
    turn_id: str  # equal for a turn and its copies
    history_id: str  # of the messages before it


def message_id(message: Message) -> str:
    """A digest of what a client keeps of a message when it sends it again."""
    _, _, after_reasoning = message["content"].rpartition("</think>")
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return digest(message["role"], after_reasoning.strip(), functions)


def is_from_log(conversation: Conversation) -> bool:
    has_session_id = conversation.group != digest(first_user_message(conversation.messages))
    return conversation.is_request or has_session_id


def turn_ids(conversation: Conversation) -> dict[int, TurnIds]:
    """By each answer's index. The index past the end is that of an answer yet to come."""
    from_log = is_from_log(conversation)
    ids = {}
    history_id = conversation.group
    previous = ""
    repeats: Counter[tuple[str, str]] = Counter()
    for index, message in enumerate(conversation.messages):
        if message["role"] in SYSTEM_ROLES:
            continue
        current = message_id(message)
        next_history_id = digest(history_id, current)
        if message["role"] == "assistant" and from_log:
            # Agents shorten or drop older messages, so only the previous one identifies a turn.
            repeats[previous, current] += 1
            context = (conversation.group, previous, repeats[previous, current])
            ids[index] = TurnIds(digest(context, current), history_id)
        elif message["role"] == "assistant":
            ids[index] = TurnIds(next_history_id, history_id)
        history_id = next_history_id
        previous = current
    ids[len(conversation.messages)] = TurnIds(history_id, history_id)
    return ids


def setup_id(conversation: Conversation) -> str:
    """Tells apart a dataset's chats that differ only in their system messages or tools."""
    if is_from_log(conversation):
        return ""  # an agent changes both from one request to the next
    systems = [message for message in conversation.messages if message["role"] in SYSTEM_ROLES]
    return digest(systems, conversation.tools)


def copy_rank(last: Example) -> str:
    """Of a turn's copies, the one with the lowest rank is kept.

    That is the one in the shortest conversation, which is the next request after the turn's own.
    Content breaks ties, so that the order of reading decides nothing.
    """
    return f"{len(last.conversation.messages):09d}{last.key(with_answer=True)}"


class Turns:
    """The turns to train on. They are kept in SQLite, so memory does not grow with the data."""

    def __init__(
        self, store: sqlite3.Connection, conversations: Iterable[Conversation], answered: bool
    ) -> None:
        """With `answered`, turns that await their answer are left out."""
        self.store = store
        self.count = 0  # originals and copies
        self.unanswered = 0
        store.executescript(CREATE_TABLES)
        for conversation in conversations:
            self._add(conversation, answered)

    def __iter__(self) -> Iterator[tuple[int, Example]]:
        """In the order of reading, each with the row of its conversation."""
        for row, conversation, ids in self.by_conversation():
            for turn in ids:
                yield row, Example(conversation, turn)

    def by_conversation(self) -> Iterator[tuple[int, Conversation, dict[int, TurnIds]]]:
        """Each with its row, and the ids of the turns that are kept of it, in rising order."""
        for row, kept in groupby(self.store.execute(SELECT_KEPT), key=itemgetter(0)):
            ids = {turn: TurnIds(turn_id, history_id) for _, turn, turn_id, history_id in kept}
            yield row, self.conversation(row), ids

    def conversation(self, row: int) -> Conversation:
        query = "SELECT body FROM conversations WHERE rowid = ?"
        (body,) = self.store.execute(query, [row]).fetchone()
        return Conversation(**json.loads(body))

    def _add(self, conversation: Conversation, answered: bool) -> None:
        *copies, last = conversation.examples()
        ids = turn_ids(conversation)
        body = json.dumps(vars(conversation))
        row = self.store.execute("INSERT INTO conversations VALUES (?)", [body]).lastrowid
        if answered and last.answer is None:
            self.unanswered += 1
        else:
            self.count += 1
            self.store.execute(ADD_ORIGINAL, (*ids[last.turn], row, last.turn))
        if not copies:
            return
        self.count += len(copies)
        rank = copy_rank(last)
        setup = setup_id(conversation)
        for copy in copies:
            turn_id, history_id = ids[copy.turn]
            values = {
                "key": turn_id + setup,
                "turn_id": turn_id,
                "history_id": history_id,
                "rank": rank,
                "conversation": row,
                "turn": copy.turn,
            }
            self.store.execute(ADD_COPY, values)
