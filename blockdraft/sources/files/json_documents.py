"""Streams the records of a JSON array, of indented objects, or of a large {"data": [...]}.

They go through the standard library's decoder, so that an array and JSON Lines accept the same
values. Logs that Python wrote hold NaN and halves of surrogate pairs, which streaming parsers such
as ijson refuse or alter, and those parsers do not give the line of a record.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from blockdraft.sources.exports import WRAPPER_KEYS, named_row
from blockdraft.sources.fields import Fields, normalize_name
from blockdraft.sources.files.text_files import (
    MAX_DEPTH,
    MAX_RECORD,
    TextFile,
    UnusableFile,
    has_bad_byte,
    too_long,
)
from blockdraft.sources.records import HeaderScore

READ_AT_ONCE = 2**20  # characters
# A smaller export is parsed whole, since any of its keys may show it to be one record after all.
LARGE_EXPORT = 2**22  # characters
# Files that were joined end to end have a byte-order mark between two values, and text that was
# pasted has comments and Markdown's fences.
SEPARATORS = re.compile(r"(?:[\s,\ufeff]+|(?://|```)[^\n]*\n)*+")
KEY = re.compile(r'[\s,]*"([^"\\\n]*)"\s*:\s*')
# The decoder reports a cut literal or escape, such as "-Infin", at its start.
MAX_CUT_TOKEN = 16
DECODER = json.JSONDecoder()


class Value(NamedTuple):
    line: int  # where it starts
    value: Any
    has_bad_byte: bool


class Export(NamedTuple):
    fields: Fields  # those before its rows
    rows_start: int  # the position after their "["


def export_at(text: str, position: int, score: HeaderScore) -> Export | None:
    """The opening of an object that has a list of rows, and no prompt before it."""
    if not text.startswith("{", position):
        return None
    fields: Fields = {}
    position += 1
    while key := KEY.match(text, position):
        name = normalize_name(key[1])
        if name in WRAPPER_KEYS and text.startswith("[", key.end()):
            return None if score(list(fields)) else Export(fields, key.end() + 1)
        try:
            fields[name], position = DECODER.raw_decode(text, key.end())
        except (ValueError, RecursionError):
            return None
    return None


class Document:
    """The part of a file that is being parsed, with the parser's position and line in it."""

    def __init__(self, file: TextFile, path: Path, score: HeaderScore) -> None:
        self.file = file
        self.path = path
        self.score = score
        self.text = ""
        self.position = 0
        self.line = 1

    def values(self) -> Iterator[Value]:
        while self.next_character():
            if self.consume("["):
                yield from self.items()
            else:
                yield from self.value_or_rows()
        self.file.check_whole()

    def items(self) -> Iterator[Value]:
        while not self.consume("]"):
            yield self.value()

    def value_or_rows(self) -> Iterator[Value]:
        """An export is read row by row if it is large, or if one of its rows is damaged."""
        while not (parsed := self.parse()):
            if self.remaining > LARGE_EXPORT and self.export():
                break
            if not self.read_more():
                break
        is_sound = parsed and not has_bad_byte(self.text[self.position : parsed[1]])
        export = None if is_sound else self.export()
        if export is None:
            yield self.take(*parsed) if parsed else self.value()
            return
        self.advance_to(export.rows_start)
        for row in self.items():
            yield row._replace(value=named_row(row.value, export.fields))
        while not self.consume("}"):  # the keys and values after the rows
            self.value()
            self.consume(":")

    def export(self) -> Export | None:
        return export_at(self.text, self.position, self.score)

    def value(self) -> Value:
        while not (parsed := self.parse()):
            if not self.read_more():
                raise self.refusal()
        return self.take(*parsed)

    def take(self, value: Any, end: int) -> Value:
        taken = Value(self.line, value, has_bad_byte(self.text[self.position : end]))
        self.advance_to(end)
        return taken

    def parse(self) -> tuple[Any, int] | None:
        """The next value and its end, if the text that was read so far holds one."""
        try:
            value, end = DECODER.raw_decode(self.text, self.position)
        except (ValueError, RecursionError):
            return None
        may_go_on = isinstance(value, int | float) and end > len(self.text) - MAX_CUT_TOKEN
        return self.parse() if may_go_on and self.read_more() else (value, end)

    def refusal(self) -> UnusableFile:
        """Why no value starts here."""
        line = self.line
        cause = "a number"  # with more digits than Python converts, if the error is no other
        try:
            DECODER.raw_decode(self.text, self.position)
        except RecursionError:
            problem = f"nests deeper than {MAX_DEPTH} levels"
            return UnusableFile(self.path, problem, "Remove that record.", line)
        except ValueError as error:
            if isinstance(error, json.JSONDecodeError):
                if ran_out_of_text(error):
                    if self.remaining > MAX_RECORD:
                        return too_long(self.path, line)
                    self.file.check_whole()
                line = self.line_at(error.pos)
                cause = error.msg
        fix = "Save one array of records, or one record on each line."
        return UnusableFile(self.path, f"is not valid JSON ({cause})", fix, line)

    @property
    def remaining(self) -> int:
        return len(self.text) - self.position

    def line_at(self, position: int) -> int:
        return self.line + self.text.count("\n", self.position, position)

    def advance_to(self, position: int) -> None:
        self.line = self.line_at(position)
        self.position = position

    def next_character(self) -> str:
        """It skips the separators. Empty at the end of the file."""
        while True:
            separators = SEPARATORS.match(self.text, self.position)
            assert separators is not None
            self.advance_to(separators.end())
            character = self.text[self.position : self.position + 1]
            is_unfinished = character in ("", "/", "`")  # a comment's line may end further on
            if not is_unfinished or not self.read_more():
                return "" if self.remaining == 3 and self.text.endswith("```") else character

    def consume(self, character: str) -> bool:
        if self.next_character() != character:
            return False
        self.position += 1
        return True

    def read_more(self) -> bool:
        """Drops the parsed text and reads on. False at the file's end and the record's limit."""
        if self.remaining > MAX_RECORD:
            return False
        # A long record is parsed anew after each read, so doubling keeps the total work linear.
        more = self.file.read(max(READ_AT_ONCE, self.remaining))
        if not more:
            return False
        self.text = self.text[self.position :] + more
        self.position = 0
        return True


def ran_out_of_text(error: json.JSONDecodeError) -> bool:
    return "Unterminated" in error.msg or error.pos > len(error.doc) - MAX_CUT_TOKEN
