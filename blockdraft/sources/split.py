"""Remove duplicates, hold out whole groups, and fix the order in which examples are used.

The examples are kept in a temporary SQLite file, so memory does not grow with the data.
"""

import hashlib
import math
import sqlite3
from collections.abc import Iterable, Iterator
from heapq import merge
from typing import NamedTuple

from blockdraft.errors import InputError
from blockdraft.files import digest
from blockdraft.sources.example import Conversation, Example
from blockdraft.sources.turns import Turns

HOLD_OUT_EVERY = 20
MOST_HELD_OUT = 1000

CREATE_TABLES = """
    CREATE TABLE examples (key TEXT PRIMARY KEY, group_key TEXT, conversation, turn) WITHOUT ROWID;
    CREATE TABLE ordered (position INTEGER PRIMARY KEY, conversation, turn, held_out);
"""
# Of duplicates in several groups, the same one stays whatever the order of reading.
ADD_EXAMPLE = """
    INSERT INTO examples VALUES (:key, :group_key, :conversation, :turn) ON CONFLICT (key)
    DO UPDATE SET group_key = :group_key, conversation = :conversation, turn = :turn
    WHERE :group_key < group_key
"""
# Keys are digests that include the seed, so to sort by them is to shuffle.
SELECT_EXAMPLES = "SELECT key, group_key, conversation, turn FROM examples ORDER BY key"
SELECT_GROUP_SIZES = """
    SELECT group_key, COUNT(*) FROM examples GROUP BY group_key ORDER BY group_key
"""
SELECT_SLICE = """
    SELECT conversation, turn, held_out FROM ordered WHERE position >= ? ORDER BY position LIMIT ?
"""


class Slot(NamedTuple):
    """An example's place in the final order, which is that of these tuples."""

    rank: int
    held_out: bool
    key: str
    conversation: int
    turn: int


class Split:
    """Any prefix of the examples is a fair sample, so preparing may stop when its time is up."""

    def __init__(self, conversations: Iterable[Conversation], keep_answers: bool, seed: int):
        self.store = sqlite3.connect("")
        try:
            self.store.executescript(CREATE_TABLES)
            self.turns = Turns(self.store, conversations, keep_answers)
            self._add_examples(keep_answers, seed)
            (self.size,) = self.store.execute("SELECT COUNT(*) FROM examples").fetchone()
            if not self.size:
                raise InputError(
                    "The data has no answers to keep. Name their column with --answer-column, "
                    "or use --answers regenerate."
                )
            self.duplicates = self.turns.count - self.size
            self.unanswered = self.turns.unanswered
            # Prepared data stores this, and is only continued from sources that give it again.
            self.digest = self._order_examples(self._held_out_groups())
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot sort the prompts in the folder TMPDIR: {error}") from error

    def summary(self) -> str:
        parts = [f"{self.size:,} prompts"]
        if self.duplicates:
            parts.append(f"skipped {self.duplicates:,} duplicates or resent turns")
        if self.unanswered:
            parts.append(f"skipped {self.unanswered:,} with no answer")
        return "; ".join(parts)

    def take(self, start: int, count: int) -> list[tuple[Example, bool]]:
        """Examples, each with whether it is held out."""
        return [
            (Example(self.turns.conversation(row), turn), bool(held_out))
            for row, turn, held_out in self.store.execute(SELECT_SLICE, (start, count))
        ]

    def _add_examples(self, keep_answers: bool, seed: int) -> None:
        for row, example in self.turns:
            values = {
                "key": digest(seed, example.key(keep_answers)),
                "group_key": digest(seed, example.conversation.group),
                "conversation": row,
                "turn": example.turn,
            }
            self.store.execute(ADD_EXAMPLE, values)

    def _held_out_groups(self) -> set[str]:
        """Groups that make up about one part in HOLD_OUT_EVERY, and never all of them."""
        quota = min(MOST_HELD_OUT, math.ceil(self.size / HOLD_OUT_EVERY))
        held_out = set()
        smallest_group = ""
        smallest_size = self.size
        for group, size in self.store.execute(SELECT_GROUP_SIZES):
            if size == self.size:  # the only group has to train
                return set()
            if size < smallest_size:
                smallest_group = group
                smallest_size = size
            if size <= quota:
                held_out.add(group)
                quota -= size
        # If every group exceeds the quota, too much validation data is better than none.
        return held_out or {smallest_group}

    def _slots(self, held_out_groups: set[str], held_out: bool) -> Iterator[Slot]:
        """One side of the split. Held-out ranks are spaced so as to fall evenly among the rest."""
        spacing = HOLD_OUT_EVERY - 1 if held_out else 1
        rank = 0
        for key, group, conversation, turn in self.store.execute(SELECT_EXAMPLES):
            if (group in held_out_groups) == held_out:
                yield Slot(rank, held_out, key, conversation, turn)
                rank += spacing

    def _order_examples(self, held_out_groups: set[str]) -> str:
        """Interleaves the two sides and numbers the examples. Returns a digest of that order."""
        training = self._slots(held_out_groups, held_out=False)
        validation = self._slots(held_out_groups, held_out=True)
        checksum = hashlib.sha256()
        for position, slot in enumerate(merge(training, validation)):
            checksum.update(f"{slot.key}{slot.held_out}".encode())
            values = (position, slot.conversation, slot.turn, slot.held_out)
            self.store.execute("INSERT INTO ordered VALUES (?, ?, ?, ?)", values)
        return checksum.hexdigest()[:24]
