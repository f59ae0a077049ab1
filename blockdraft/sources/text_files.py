"""Bytes to lines and JSON values, within the limits on size and nesting.

JSON is streamed through the standard library's decoder, so that an array and JSON Lines accept
the same values. Logs that Python wrote hold NaN and halves of surrogate pairs, which streaming
parsers such as ijson refuse or alter, and those parsers do not give the line of a record.
"""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from blockdraft.errors import InputError

MAX_RECORD = 2**26  # characters
MAX_DEPTH = 100
READ_AT_ONCE = 2**20  # characters
GZIP_MAGIC = b"\x1f\x8b"
BAD_BYTE = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of an undecodable byte
MAX_PARTIAL_BYTES = 3  # a UTF-8 character has at most four
# Files that were joined end to end have a byte-order mark between two values.
VALUE_START = re.compile(r"[^\s,\ufeff]")
# The decoder reports a cut literal or escape, such as "-Infin", at its start.
MAX_CUT_TOKEN = 16


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzip = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    return gzip.open(path) if is_gzip else path.open("rb")


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    """UTF-8, or the encoding that a byte-order mark names, gzipped or not."""
    with open_bytes(path) as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(open_bytes(path), "utf-16" if is_utf16 else "utf-8-sig", errors)


def check_encoding(text: str, path: Path, first_line: int) -> None:
    if text.isascii():
        return
    if bad_byte := BAD_BYTE.search(text):
        line = first_line + text.count("\n", 0, bad_byte.start())
        raise InputError(f"{path} line {line} is not UTF-8 text. Save the file as UTF-8.")


def too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path} line {line} starts a record of over {MAX_RECORD:,} characters. "
        "Remove it, or put one record on each line."
    )


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path, "surrogateescape") as file:
        number = 0
        while line := file.readline(MAX_RECORD + 1):
            number += 1
            if len(line) > MAX_RECORD and not line.endswith("\n"):
                raise too_long(path, number)
            if line.startswith("{") and not line.endswith(("\n", "}")):
                # A log that is still being written may end within a character.
                check_encoding(line[:-MAX_PARTIAL_BYTES], path, number)
            else:
                check_encoding(line, path, number)
            yield line


def is_too_deep(value: Any) -> bool:
    """Goes level by level, since recursion would overflow on the very values that it looks for."""
    level = [value]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list | tuple):
                children.extend(item)
        if not children:
            return False
        level = children
    return any(isinstance(item, dict | list | tuple) for item in level)


def parse_if_json(value: Any) -> Any:
    """The object or list that a string holds as JSON text. Anything else stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return value
    return value if is_too_deep(parsed) else parsed


class TextBuffer:
    """The part of a file that is being parsed, with the parser's position and line in it."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self.file = file
        self.path = path
        self.text = ""
        self.position = 0
        self.line = 1

    @property
    def remaining(self) -> int:
        return len(self.text) - self.position

    def line_at(self, position: int) -> int:
        return self.line + self.text.count("\n", self.position, position)

    def advance_to(self, position: int) -> None:
        self.line = self.line_at(position)
        self.position = position

    def skip_separators(self) -> None:
        start = VALUE_START.search(self.text, self.position)
        self.advance_to(start.start() if start else len(self.text))

    def consume(self, prefix: str) -> bool:
        if not self.text.startswith(prefix, self.position):
            return False
        self.advance_to(self.position + len(prefix))
        return True

    def read_more(self) -> bool:
        """Drops the parsed text and reads on. Returns False at the end of the file."""
        # A long record is parsed anew after each read, so doubling keeps the total work linear.
        more = self.file.read(max(READ_AT_ONCE, self.remaining))
        if not more:
            return False
        check_encoding(more, self.path, self.line_at(len(self.text)))
        self.text = self.text[self.position :] + more
        self.position = 0
        return True


def json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """The items of an array, or objects that each span lines, with the line where each starts."""
    decoder = json.JSONDecoder()
    in_array = False
    with open_text(path, "surrogateescape") as file:
        buffer = TextBuffer(file, path)
        while True:
            buffer.skip_separators()
            if buffer.consume("]" if in_array else "["):
                in_array = not in_array
                continue
            try:
                value, end = decoder.raw_decode(buffer.text, buffer.position)
            except RecursionError:
                raise InputError(
                    f"{path} line {buffer.line} nests deeper than {MAX_DEPTH} levels. "
                    "Remove that record."
                ) from None
            except ValueError as error:
                if buffer.remaining > MAX_RECORD:
                    if ran_out_of_text(error):
                        raise too_long(path, buffer.line) from error
                elif buffer.read_more():
                    continue
                elif buffer.remaining == 0 and not in_array:
                    return
                raise invalid_json(error, buffer) from error
            yield buffer.line, value
            buffer.advance_to(end)


def ran_out_of_text(error: ValueError) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    return "Unterminated" in error.msg or error.pos > len(error.doc) - MAX_CUT_TOKEN


def invalid_json(error: ValueError, buffer: TextBuffer) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        line = buffer.line_at(error.pos)
        cause = error.msg
    else:  # an integer with more digits than Python converts
        line = buffer.line
        cause = "a number"
    return InputError(
        f"{buffer.path} line {line} is not valid JSON ({cause}). "
        "Save one array of records, or one record on each line."
    )
