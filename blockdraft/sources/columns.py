"""Notices a source whose columns are not those expected, without holding its records back."""

import re
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.sources.batches import is_batch_output
from blockdraft.sources.conversations import ANSWER_COLUMNS, request_in
from blockdraft.sources.example import NAMED_PER_REASON, Skips
from blockdraft.sources.fields import fields_of, normalize_name
from blockdraft.sources.files.text_files import UnusableFile

# If a file starts with this many records that have no prompt, its columns are at fault.
MAX_UNKNOWN_RECORDS = 10_000
# These do not count: an idle server logs them for days before its first request.
HEALTH_CHECK = re.compile(r"health|heartbeat|/(ping|ready|live|metrics|models)", re.IGNORECASE)
LONGEST_HEALTH_CHECK = 2_000  # characters
ANSWER_SAMPLE = 1_000  # conversations
NO_PROMPT = "it has no prompt"


def is_health_check(value: Any) -> bool:
    text = str(value)
    return len(text) <= LONGEST_HEALTH_CHECK and HEALTH_CHECK.search(text) is not None


class Promptless:
    """The records before a file's first prompt.

    If none follows, one error that lists the columns is of more use than a warning for each.
    """

    def __init__(self) -> None:
        self.count = 0
        self.unknown = 0  # those that are not health checks
        self.places: list[str] = []  # of the first few
        self.example: Any = None

    def add(self, where: str, value: Any) -> None:
        self.count += 1
        if self.count <= NAMED_PER_REASON:
            self.places.append(where)
        is_unknown = not is_health_check(value)
        if self.count == 1 or (is_unknown and not self.unknown):
            self.example = value
        if is_unknown:
            self.unknown += 1

    def report(self, skips: Skips) -> None:
        for where in self.places:
            skips.add(where, NO_PROMPT)
        if unnamed := self.count - len(self.places):
            skips.counts[NO_PROMPT] += unnamed

    def refusal(self, source: str | Path) -> UnusableFile:
        if is_batch_output(self.example):
            problem = "holds a batch's answers without their requests"
            return UnusableFile(source, problem, "Name a folder with both files.")
        names = ", ".join(map(str, self.example))
        problem = f"has no known prompt column; it has: {names:.300}"
        return UnusableFile(source, problem, "Name one with --prompt-column.")


class AnswerColumn:
    """Looks for the column of --answer-column in a source's first records."""

    def __init__(self, source: str, asked: str | None) -> None:
        self.source = source
        self.missing = normalize_name(asked) if asked else None
        self.names: dict[str, None] = {}  # in their order
        self.records = 0

    def see(self, value: Any) -> None:
        if self.missing is None or not isinstance(value, dict):
            return
        self.names |= dict.fromkeys(map(normalize_name, [*value, *request_in(fields_of(value))]))
        self.records += 1
        if self.missing in self.names:
            self.missing = None
        elif self.records == ANSWER_SAMPLE:
            self.check()

    def check(self) -> None:
        """The option serves all sources, so one that has nothing like an answer is only named."""
        if self.missing is None or not self.names:
            return
        absent = f"{self.source} has no column {self.missing}; it has: {', '.join(self.names):.300}"
        likely = get_close_matches(self.missing, self.names, 1)
        likely += [name for name in self.names if name in ANSWER_COLUMNS]
        if likely:
            raise InputError(f"{absent}. Did you mean --answer-column {likely[0]}?")
        note(f"Warning: {absent}. If one holds the answers, name it with --answer-column.")
        self.missing = None
