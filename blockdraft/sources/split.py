"""Remove duplicates, hold out whole groups, and fix the order in which examples are used.

The examples are kept in a temporary SQLite file, so memory does not grow with their text.
"""

import hashlib
import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from heapq import merge
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from blockdraft.errors import InputError
from blockdraft.files import digest
from blockdraft.sources.example import Conversation, Example, Keys
from blockdraft.sources.history import Entry, History, short_id
from blockdraft.sources.turns import Turns, is_from_log

HOLD_OUT_EVERY = 20
MOST_HELD_OUT = 1000
SMALLEST_SOURCE = 10  # prompts; a smaller one holds out nothing of its own
FEWEST_SCREENED = 8  # examples of one conversation
# Of some examples of one conversation, the turns that are sure to be too long.
Screen = Callable[[list[Example]], set[int]]

CREATE_TABLES = """
    CREATE TABLE examples (
        key TEXT PRIMARY KEY, group_key TEXT, conversation, turn, source, prompt_id, group_id,
        turn_id, history_id, is_copy
    ) WITHOUT ROWID;
    CREATE TABLE ordered (
        position INTEGER PRIMARY KEY, conversation, turn, held_out, prompt_id, group_id,
        turn_id, is_left_out
    );
"""
# Of duplicates in several groups, the same one stays whatever the order of reading.
ADD_EXAMPLE = """
    INSERT INTO examples
    VALUES (
        :key, :group_key, :conversation, :turn, :source, :prompt_id, :group_id,
        :turn_id, :history_id, :is_copy
    )
    ON CONFLICT (key) DO UPDATE
    SET group_key = :group_key, conversation = :conversation, turn = :turn, source = :source,
        group_id = :group_id, turn_id = :turn_id, history_id = :history_id, is_copy = :is_copy
    WHERE :group_key < group_key
"""
# Keys are digests that include the seed, so to sort by them is to shuffle.
SELECT_EXAMPLES = "SELECT * FROM examples ORDER BY key"
SELECT_SLICE = """
    SELECT conversation, turn, held_out FROM ordered
    WHERE position >= ? AND position < ? AND NOT is_left_out ORDER BY position
"""
SELECT_ENTRIES = "SELECT prompt_id, group_id, held_out, turn_id FROM ordered ORDER BY position"


class Candidate(NamedTuple):
    """A row of the table `examples`."""

    key: str  # equal for duplicates; each side of a source is in the order of its keys
    group_key: str
    conversation: int
    turn: int
    source: int
    prompt_id: int
    group_id: int
    # In a log, and else 0:
    turn_id: int
    history_id: int
    is_copy: bool

    def is_new(self, history: History) -> bool:
        """A turn's copy comes to light when its own request is rotated out of the log."""
        is_old_turn = self.is_copy and bool({self.turn_id, self.history_id} & history.turns)
        return self.prompt_id not in history.prompts and not is_old_turn


class Screened(NamedTuple):
    """A conversation with many examples, as far as its turns that are too long need it."""

    outline: Conversation  # without messages or tools
    too_long: set[int]


class Slot(NamedTuple):
    """An example's place in its source's order, which is that of these tuples."""

    rank: int
    held_out: bool
    candidate: Candidate


class Split:
    """Any prefix of the examples is a fair sample, so preparing may stop when its time is up.

    Sources take turns in it, each for as long as it has examples.
    """

    def __init__(
        self,
        conversations: Iterable[Conversation],
        keep_answers: bool,
        seed: int,
        screen: Screen = lambda examples: set(),
    ) -> None:
        """`screen` spares a long conversation from being loaded for each turn that is skipped."""
        self.screen = screen
        self.kept_turns: dict[int, list[int]] = {}  # by row, of those to screen
        self.screened: dict[int, Screened] = {}  # by row
        self.keep_answers = keep_answers
        self.seed = seed
        self.store = sqlite3.connect("")
        self.sources: dict[str | None, int] = {}  # their numbers, in the order of reading
        with explained_storage():
            self.store.executescript(CREATE_TABLES)
            self.turns = Turns(self.store, conversations, keep_answers)
            for candidate in self.candidates():
                self.store.execute(ADD_EXAMPLE, candidate._asdict())
        (self.prompts,) = self.store.execute("SELECT COUNT(*) FROM examples").fetchone()
        if not self.prompts:
            raise InputError(
                "The data has no answers to keep. Name their column with --answer-column, "
                "or use --answers regenerate."
            )
        self.duplicates = self.turns.count - self.prompts
        self.unanswered = self.turns.unanswered
        self.select(History())

    def select(self, history: History) -> None:
        """Order the examples that earlier rounds left open. Their groups stay on their sides."""
        with explained_storage():
            candidates = [Candidate(*row) for row in self.store.execute(SELECT_EXAMPLES)]
            # An edited file or a resumed session is a new group, with prompts of the old one.
            sides = {
                each.group_id: True for each in candidates if history.prompts.get(each.prompt_id)
            }
            sides |= history.groups

            by_source: list[list[Candidate]] = [[] for _ in self.sources]
            for candidate in candidates:
                if candidate.is_new(history):
                    by_source[candidate.source].append(candidate)
            sides = with_new_groups(sides, by_source)
            self.size = sum(map(len, by_source))
            # Prepared data stores this, and a round continues only from sources that give it again.
            self.digest = self._store_order([slots(each, sides) for each in by_source])

    def summary(self) -> str:
        parts = [f"{self.prompts:,} prompts"]
        if self.duplicates:
            parts.append(f"skipped {self.duplicates:,} duplicates or resent turns")
        if self.unanswered:
            parts.append(f"skipped {self.unanswered:,} with no answer")
        return "; ".join(parts)

    def take(self, start: int, count: int) -> list[tuple[Example, bool]]:
        """Selected examples, each with whether it is held out. Those left out leave gaps."""
        return [
            (self.example(row, turn), bool(held_out))
            for row, turn, held_out in self.store.execute(SELECT_SLICE, (start, start + count))
        ]

    def entries(self) -> list[Entry]:
        """Of the selected examples, in their order."""
        rows = self.store.execute(SELECT_ENTRIES)
        return [
            Entry(prompt, group, bool(held_out), turn) for prompt, group, held_out, turn in rows
        ]

    def candidates(self) -> Iterator[Candidate]:
        """Selected or not, and with duplicates, in the order of reading."""
        for row, conversation, ids in self.turns.by_conversation():
            if len(ids) >= FEWEST_SCREENED:
                self.kept_turns[row] = list(ids)
            keys = Keys(conversation)
            from_log = is_from_log(conversation)
            group_key = digest(self.seed, conversation.group)
            group_id = short_id(digest(conversation.group))
            source = self.sources.setdefault(conversation.source, len(self.sources))
            for turn, (turn_id, history_id) in ids.items():
                example = Example(conversation, turn)
                prompt_key = keys.of(example, with_answer=False)
                key = keys.of(example, with_answer=True) if self.keep_answers else prompt_key
                yield Candidate(
                    key=digest(self.seed, key),
                    group_key=group_key,
                    conversation=row,
                    turn=turn,
                    source=source,
                    prompt_id=short_id(prompt_key),
                    group_id=group_id,
                    turn_id=short_id(turn_id) if from_log else 0,
                    history_id=short_id(history_id) if from_log else 0,
                    is_copy=turn < len(conversation.messages) - 1,
                )

    def example(self, row: int, turn: int) -> Example:
        if row in self.kept_turns and row not in self.screened:
            conversation = self.turns.conversation(row)
            too_long = self.screen([Example(conversation, each) for each in self.kept_turns[row]])
            outline = replace(conversation, messages=[], tools=None)
            self.screened[row] = Screened(outline, too_long)
        if row in self.screened and turn in self.screened[row].too_long:
            return Example(self.screened[row].outline, turn, is_too_long=True)
        return Example(self.turns.conversation(row), turn).alone()

    def _store_order(self, orders: list[Iterator[Slot]]) -> str:
        """Interleaves the sources and numbers the examples. Returns a digest of that order."""
        self.store.execute("DELETE FROM ordered")
        in_turns = [slot for turn in zip_longest(*orders) for slot in turn if slot]
        # With kept answers, a held-out prompt can come again with another answer. That may not
        # train, unless nothing else would.
        leaking = {slot.candidate.prompt_id for slot in in_turns if slot.held_out}
        if all(slot.candidate.prompt_id in leaking for slot in in_turns):
            leaking = set()
        checksum = hashlib.sha256()
        for position, (_, held_out, each) in enumerate(in_turns):
            checksum.update(f"{each.key}{held_out}".encode())
            is_left_out = not held_out and each.prompt_id in leaking
            ids = each.prompt_id, each.group_id, each.turn_id
            values = position, each.conversation, each.turn, held_out, *ids, is_left_out
            self.store.execute("INSERT INTO ordered VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
        return checksum.hexdigest()[:24]


@contextmanager
def explained_storage() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"Cannot sort the prompts in the folder TMPDIR: {error}") from error


def with_new_groups(sides: dict[int, bool], by_source: list[list[Candidate]]) -> dict[int, bool]:
    """Whether each group is held out. Each source holds out its own part of its new groups."""
    everything = [candidate for source in by_source for candidate in source]
    large = [source for source in by_source if len(source) >= SMALLEST_SOURCE]
    most = max(1, MOST_HELD_OUT // len(by_source))
    held_out: set[int] = set()
    for source in large:
        held_out |= groups_to_hold_out([c for c in source if c.group_id not in sides], most)
    if not held_out:
        new = [candidate for candidate in everything if candidate.group_id not in sides]
        held_out = groups_to_hold_out(new, MOST_HELD_OUT)
    return {each.group_id: each.group_id in held_out for each in everything} | sides


def groups_to_hold_out(candidates: list[Candidate], most: int) -> set[int]:
    """Groups that make up about one part in HOLD_OUT_EVERY, and never all of them."""
    sizes = Counter(each.group_id for each in sorted(candidates, key=attrgetter("group_key")))
    if len(sizes) < 2:  # the only group has to train
        return set()
    quota = min(most, math.ceil(len(candidates) / HOLD_OUT_EVERY))
    held_out = set()
    for group, size in sizes.items():
        if size <= quota:
            held_out.add(group)
            quota -= size
    # If every group exceeds the quota, too much validation data is better than none.
    return held_out or {min(sizes, key=sizes.__getitem__)}


def slots(candidates: list[Candidate], sides: dict[int, bool]) -> Iterator[Slot]:
    """One source's order. Held-out ranks are spaced so as to fall evenly among the rest."""
    training = [each for each in candidates if not sides[each.group_id]]
    validation = [each for each in candidates if sides[each.group_id]]
    return merge(
        (Slot(rank, False, each) for rank, each in enumerate(training)),
        (Slot(rank * (HOLD_OUT_EVERY - 1), True, each) for rank, each in enumerate(validation)),
    )
