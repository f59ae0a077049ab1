"""Files to text and lines, and the limits on size and nesting that all readers share."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from blockdraft.errors import InputError
from blockdraft.sources.files.compression import Unpacked

MAX_RECORD = 2**26  # characters
MAX_DEPTH = 100
UTF8 = "utf-8-sig"  # with or without a byte-order mark
UTF16 = "utf-16"
WINDOWS = "cp1252"
MARK_AS_WINDOWS = "ï»¿"  # the byte-order mark of damaged UTF-8, which must not hide a header
UNICODE_SAMPLE = 2**10  # bytes
WINDOWS_SAMPLE = 2**23  # bytes; an English table may have its first accent far down
BAD_BYTE = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of an undecodable byte
NOT_UTF8 = "it is not UTF-8 text"


class UnusableFile(InputError):
    """It refuses a file that was named, and skips one among several in a folder."""

    def __init__(self, path: str | Path, problem: str, fix: str, line: int | None = None) -> None:
        super().__init__(f"{path}{f' line {line}' if line else ''} {problem}. {fix}")
        self.lost = f"{path} from line {line} on" if line else str(path)
        self.reason = f"it {problem}"


class TextFile(io.TextIOWrapper):
    def __init__(self, path: Path, encoding: str, errors: str) -> None:
        self.unpacked = Unpacked(path)
        super().__init__(io.BufferedReader(self.unpacked), encoding, errors)

    def check_whole(self) -> None:
        """To be called at the end of the text."""
        if self.unpacked.is_cut:
            raise EOFError


def encoding_of(path: Path, may_be_windows: bool = False) -> str:
    """Excel and Notepad save tables and plain text as Windows-1252. JSON and code are Unicode."""
    with io.BufferedReader(Unpacked(path)) as file:
        sample = file.read(WINDOWS_SAMPLE if may_be_windows else UNICODE_SAMPLE)
    last_resort = WINDOWS if may_be_windows else UTF8
    found = chardet.detect(
        sample,
        max_bytes=WINDOWS_SAMPLE,
        include_encodings=("ascii", "utf-8", UTF8, UTF16, last_resort),
        no_match_encoding=last_resort,
        empty_input_encoding=UTF8,
        compat_names=False,
    )
    # It names none for binary data, and ASCII may go on as UTF-8 after the sample.
    encoding = found["encoding"] or UTF8
    return UTF8 if encoding == "ascii" else encoding


def open_text(path: Path, errors: str = "strict") -> TextFile:
    """UTF-8 or UTF-16, compressed or not."""
    return TextFile(path, encoding_of(path), errors)


def has_bad_byte(text: str) -> bool:
    return not text.isascii() and BAD_BYTE.search(text) is not None


def too_long(path: Path, line: int) -> UnusableFile:
    return UnusableFile(
        path,
        f"starts a record of over {MAX_RECORD:,} characters",
        "Remove it, or put one record on each line.",
        line,
    )


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """They may have bad bytes. Raises EOFError after the last whole line of a cut archive."""
    with TextFile(path, encoding, "surrogateescape") as file:
        number = 0
        while line := file.readline(MAX_RECORD + 1):
            number += 1
            if not line.endswith("\n"):
                if len(line) > MAX_RECORD:
                    raise too_long(path, number)
                file.check_whole()
            yield line.removeprefix(MARK_AS_WINDOWS)
        file.check_whole()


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
