"""The pieces of code that a request can be about, each with the placeholders that it fills."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from blockdraft.sources.code.commits import Change
from blockdraft.sources.code.functions import Function, functions_in
from blockdraft.sources.code.tasks import first_sentence, task_of

Values = dict[str, str]  # by placeholder

MOST_EXCERPTS = 16  # of a file
NOT_ACTIONS = {"are", "be", "can", "does", "has", "is", "nolint", "should", "todo", "was", "will"}
TAG = re.compile(r"^\s*@\w", re.MULTILINE)  # such as @param, which ends a description


class Piece(NamedTuple):
    start: int  # its first line, from 0
    body: range  # the lines that an editor might be asked to fill in
    values: Values


def quoted(lines: list[str]) -> str:
    return textwrap.dedent("\n".join(lines)).strip("\n")


def within(values: Values, most: int) -> Values:
    return {name: text for name, text in values.items() if text.strip() and len(text) <= most}


def task_in(description: str, name: str) -> str:
    """Go's comments open with the function's name."""
    sentence = first_sentence(description.removeprefix(f"{name} "))
    verb, second, *_ = [*sentence.split(), "", ""]
    if NOT_ACTIONS & {verb.lower(), second} or not verb[1:].islower():
        return ""
    if second.istitle() and not verb.endswith("s"):  # a title, such as "Logger Middleware"
        return ""
    if verb.endswith("xes"):
        sentence = sentence.replace("xes", "x", 1)
    return task_of(sentence) or ""


def function_piece(function: Function, lines: list[str], most: int) -> Piece:
    description = TAG.split(function.description)[0]
    body = range(function.body_start, function.end)
    values = {
        "name": function.name,
        "signature": function.signature,
        "comment": first_sentence(description),
        "task": task_in(description, function.name),
        "code": quoted(lines[function.start : function.end]),
        "stub": quoted(lines[function.start : function.body_start]),
    }
    if len(body) > 3:
        values["start"] = quoted(lines[function.start : body.start + 2])
    return Piece(function.start, body, within(values, most))


def excerpt_pieces(lines: list[str], most: int) -> list[Piece]:
    """Runs of whole lines that do not overlap, from all over the file."""
    pieces = []
    start = 0
    while start < len(lines):
        end = start
        length = 0
        while end < len(lines) and length + len(lines[end]) < most:
            length += len(lines[end]) + 1
            end += 1
        # Where it can, an excerpt ends at a blank line, so that the next begins with a statement.
        blanks = [row for row in range((start + end) // 2 + 1, end) if not lines[row].strip()]
        if blanks and end < len(lines):
            end = blanks[-1]
        if values := within({"excerpt": quoted(lines[start:end])}, most):
            pieces.append(Piece(start, range(start, end), values))
        start = max(end, start + 1)
    stride = max(1, len(pieces) // MOST_EXCERPTS)
    return pieces[::stride][:MOST_EXCERPTS]


def file_pieces(code: str, path: Path, most: int) -> Iterator[Piece]:
    """A file's functions, or else excerpts. No value has more than `most` characters."""
    lines = code.split("\n")
    functions = list(functions_in(code, path))
    for function in functions:
        yield function_piece(function, lines, most)
    if not functions:
        yield from excerpt_pieces(lines, most)


def change_values(change: Change, most: int) -> Values:
    """`before` is the function that was changed, or the hunk's lines if that is too long."""
    lines = change.before.split("\n")
    before = quoted(lines[change.rows.start : change.rows.stop])
    middle = (change.rows.start + change.rows.stop) // 2
    for function in functions_in(change.before, change.path):
        if middle < function.end:
            whole = quoted(lines[function.start : function.end])
            if function.start <= middle and len(whole) <= most:
                before = whole
            break
    return within({"message": change.message, "before": before, "diff": change.diff}, most)
