"""Bytes to lines and JSON values, within the limits on size and nesting."""

import codecs
import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from blockdraft.errors import InputError

MAX_RECORD = 2**26  # characters
MAX_DEPTH = 100
READ_AT_ONCE = 2**20
BAD_BYTE = re.compile("[\udc80-\udcff]")
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    """UTF-8, or the encoding that a byte-order mark names, gzipped or not."""
    with open_bytes(path) as file:
        utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(open_bytes(path), "utf-16" if utf16 else "utf-8-sig", errors)


def check_bytes(text: str, path: Path, line: int) -> None:
    if not text.isascii() and (bad := BAD_BYTE.search(text)):
        line += text.count("\n", 0, bad.start())
        raise InputError(f"{path} line {line} is not UTF-8 text. Save the file as UTF-8.")


def too_long(path: Path, line: int) -> InputError:
    return InputError(
        f"{path} line {line} starts a record of over {MAX_RECORD:,} characters. "
        "Remove it, or put one record on each line."
    )


def lines(path: Path) -> Iterator[str]:
    with open_text(path, "surrogateescape") as file:
        number = 0
        while line := file.readline(MAX_RECORD + 1):
            number += 1
            if len(line) > MAX_RECORD and not line.endswith("\n"):
                raise too_long(path, number)
            # A log that is being written may end within a character.
            is_cut = not line.endswith("\n") and line.startswith("{")
            check_bytes(line[:-3] if is_cut and not line.endswith("}") else line, path, number)
            yield line


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for each in level
            if isinstance(each, dict | list | tuple)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return False
    return any(isinstance(each, dict | list | tuple) for each in level)


def decoded(value: Any) -> Any:
    """The object or list that a table's cell holds as JSON text. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(ValueError, RecursionError):
            found = json.loads(value)
            return value if is_too_deep(found) else found
    return value


def json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """The items of an array, or objects that each span lines, with the line where each starts."""
    decoder, text, at, line, in_array = json.JSONDecoder(), "", 0, 1, False
    with open_text(path, "surrogateescape") as file:
        while True:
            start = BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
            line, at = line + text.count("\n", at, start), start
            if text.startswith("]" if in_array else "[", at):
                in_array, at = not in_array, at + 1
                continue
            try:
                value, end = decoder.raw_decode(text, at)
            except RecursionError:
                raise InputError(
                    f"{path} line {line} nests deeper than {MAX_DEPTH} levels. Remove that record."
                ) from None
            except ValueError as error:
                place = line + text.count("\n", at, getattr(error, "pos", at))
                is_full = len(text) - at > MAX_RECORD
                if is_full and may_go_on(error, text):
                    raise too_long(path, line) from error
                if not is_full and (more := file.read(max(READ_AT_ONCE, len(text) - at))):
                    check_bytes(more, path, line + text.count("\n", at))
                    text, at = text[at:] + more, 0
                    continue
                if at == len(text) and not in_array:
                    return
                raise InputError(
                    f"{path} line {place} is not valid JSON ({getattr(error, 'msg', 'a number')}). "
                    "Save one array of records, or one record on each line."
                ) from error
            yield line, value
            line, at = line + text.count("\n", at, end), end


def may_go_on(error: ValueError, text: str) -> bool:
    """Whether the parser only ran out of text."""
    return "Unterminated" in str(error) or getattr(error, "pos", 0) > len(text) - 16
