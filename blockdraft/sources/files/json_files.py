"""JSON Lines and JSON documents to records. The content tells them apart, not the name."""

import json
from collections.abc import Iterator
from pathlib import Path

from blockdraft.sources.example import Skips
from blockdraft.sources.files.json_documents import LARGE_EXPORT, Document, export_at
from blockdraft.sources.files.text_files import (
    NOT_UTF8,
    TextFile,
    encoding_of,
    has_bad_byte,
    parse_if_json,
    read_lines,
)
from blockdraft.sources.records import TOO_DEEP, HeaderScore, Record

COMMENT_STARTS = ("//", "```")


def shortened_lines(file: TextFile) -> Iterator[str]:
    """An array on one line may be of any length, so a long line is cut to its two ends."""
    while start := file.readline(LARGE_EXPORT):
        end = ""
        piece = start
        while not piece.endswith("\n") and (piece := file.readline(LARGE_EXPORT)):
            end = piece
        yield start + end


def opening_lines(path: Path, encoding: str) -> tuple[str, str]:
    """The first two lines that are not blank or comments. The second keeps its indentation."""
    with TextFile(path, encoding, "surrogateescape") as file:
        lines = shortened_lines(file)
        content = (line for line in lines if line.strip() and not line.startswith(COMMENT_STARTS))
        return next(content, "").strip(), next(content, "").rstrip()


def holds_json(path: Path) -> bool:
    first, _ = opening_lines(path, encoding_of(path))
    if first in ("{", "[") or first.startswith(('{"', '[{"')):
        return True
    return isinstance(parse_if_json(first), dict | list)


def is_document(first: str, second: str, score: HeaderScore) -> bool:
    """Whether a file with these opening lines is an array, indented objects or one export."""
    is_unfinished = first.endswith(("{", "[", ","))
    if first.startswith("{"):
        if first == "{" or first.endswith("["):
            return True
        if (not second or len(first) >= LARGE_EXPORT) and export_at(first, 0, score):
            return True
        # If another object follows, this is JSON Lines whose first line was cut.
        return is_unfinished and not second.startswith("{")
    if first.startswith("["):
        # JSON Lines may start with "[" too: a list of messages, or a banner such as "[INFO]".
        if is_unfinished or not second:
            return True
        return second[0].isspace() or second.startswith((",", "]"))
    return False


def document_records(
    path: Path, encoding: str, score: HeaderScore, skips: Skips
) -> Iterator[Record]:
    with TextFile(path, encoding, "surrogateescape") as file:
        for number, each in enumerate(Document(file, path, score).values(), 1):
            where = f"{path} line {each.line} (record {number})"
            if each.has_bad_byte:
                skips.add(where, NOT_UTF8)
            else:
                yield Record(where, each.value)


def line_records(path: Path, encoding: str, skips: Skips) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        # Files that were joined end to end carry a byte-order mark in the middle, and a log that
        # was emptied while its writer had it open starts with zeros.
        text = line.strip().lstrip("\ufeff\0")
        if not text or text.startswith(COMMENT_STARTS):
            continue
        where = f"{path} line {number}"
        try:
            value = json.loads(text[:-1] if text.endswith("},") else text)
        except RecursionError:
            skips.add(where, TOO_DEEP)
        except ValueError:
            skips.add(where, "it is not valid JSON")
        else:
            if has_bad_byte(text):
                skips.add(where, NOT_UTF8)
            else:
                yield Record(where, value)


def json_records(path: Path, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    encoding = encoding_of(path)
    if is_document(*opening_lines(path, encoding), score):
        return document_records(path, encoding, score, skips)
    return line_records(path, encoding, skips)
