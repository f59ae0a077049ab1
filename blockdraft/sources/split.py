"""Remove duplicates, hold out whole groups, and fix the order in which examples are used.

The examples wait in a temporary SQLite file, so memory does not grow with the data.
"""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from heapq import merge

from blockdraft.errors import InputError
from blockdraft.files import digest
from blockdraft.sources.example import Conversation, Example
from blockdraft.sources.turns import Turns

HOLD_OUT_EVERY = 20
MOST_HELD_OUT = 1000

TABLES = """
    CREATE TABLE examples (key TEXT PRIMARY KEY, family TEXT, conversation, turn) WITHOUT ROWID;
    CREATE TABLE places (place INTEGER PRIMARY KEY, conversation, turn, held_out);
"""
# Of duplicates in several groups, the same one stays whatever the order of reading.
ADD_EXAMPLE = """
    INSERT INTO examples VALUES (:key, :family, :conversation, :turn) ON CONFLICT (key)
    DO UPDATE SET family = :family, conversation = :conversation, turn = :turn
    WHERE :family < family
"""
GROUP_SIZES = "SELECT family, COUNT(*) FROM examples GROUP BY family ORDER BY family"
SLICE = "SELECT conversation, turn, held_out FROM places WHERE place >= ? ORDER BY place LIMIT ?"


class Split:
    """Any prefix of the examples is a fair sample, so a budget may stop anywhere."""

    def __init__(self, conversations: Iterable[Conversation], keep_answers: bool, seed: int):
        self.store = sqlite3.connect("")
        try:
            self.store.executescript(TABLES)
            self.turns = Turns(self.store, conversations, keep_answers)
            self._add(keep_answers, seed)
            (self.size,) = self.store.execute("SELECT COUNT(*) FROM examples").fetchone()
            if not self.size:
                raise InputError(
                    "The data has no answers to keep. Name their column with --answer-column, "
                    "or use --answers regenerate."
                )
            self.duplicates, self.unanswered = self.turns.count - self.size, self.turns.unanswered
            self.digest = self._order(self._held_out_groups())  # changes exactly when the data does
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot sort the prompts in the folder TMPDIR: {error}") from error

    def summary(self) -> str:
        left_out = {
            "duplicates or resent turns": self.duplicates,
            "with no answer": self.unanswered,
        }
        skipped = (f"; skipped {count:,} {why}" for why, count in left_out.items() if count)
        return f"{self.size:,} prompts{''.join(skipped)}"

    def take(self, start: int, count: int) -> list[tuple[Example, bool]]:
        """Examples, each with whether it is held out."""
        return [
            (Example(self.turns.conversation(row), turn), bool(held_out))
            for row, turn, held_out in self.store.execute(SLICE, (start, count))
        ]

    def _add(self, keep_answers: bool, seed: int) -> None:
        for row, example in self.turns:
            key = digest(seed, example.key(keep_answers))
            values = {"key": key, "family": digest(seed, example.conversation.group)}
            self.store.execute(ADD_EXAMPLE, values | {"conversation": row, "turn": example.turn})

    def _held_out_groups(self) -> set[str]:
        """Groups that make up about one part in HOLD_OUT_EVERY, and never all of them."""
        quota, held = min(MOST_HELD_OUT, -(-self.size // HOLD_OUT_EVERY)), set()
        smallest = self.size, ""
        for group, size in self.store.execute(GROUP_SIZES):
            smallest = min(smallest, (size, group))
            if size <= quota:
                held.add(group)
                quota -= size
        return set() if smallest[0] == self.size else held or {smallest[1]}

    def _order(self, held: set[str]) -> str:
        """Number the examples, with held-out ones at even distances. Returns their digest."""

        def side(held_out: bool, distance: int) -> Iterator[tuple[int, bool, str, int, int]]:
            rows = self.store.execute("SELECT * FROM examples ORDER BY key")
            chosen = (row for row in rows if (row[1] in held) == held_out)
            for index, (key, _, conversation, turn) in enumerate(chosen):
                yield index * distance, held_out, key, conversation, turn

        whole, merged = hashlib.sha256(), merge(side(False, 1), side(True, HOLD_OUT_EVERY - 1))
        for place, (_, held_out, key, *example) in enumerate(merged):
            whole.update(f"{key}{held_out}".encode())
            values = place, *example, held_out
            self.store.execute("INSERT INTO places VALUES (?, ?, ?, ?)", values)
        return whole.hexdigest()[:24]
