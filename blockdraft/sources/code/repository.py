"""Turn source files and their history into the requests that their owners would make."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from blockdraft.files import digest
from blockdraft.sources.code.code_files import (
    HOLDS_SECRET,
    PRIVATE_KEY,
    SECRET,
    fence_tag,
    language_of,
    read_code,
)
from blockdraft.sources.code.commits import Change, changes_in
from blockdraft.sources.code.pieces import Piece, Values, change_values, file_pieces
from blockdraft.sources.code.request_style import RequestStyle
from blockdraft.sources.code.short import short_requests
from blockdraft.sources.code.templates import draw_request
from blockdraft.sources.example import Conversation, Skips
from blockdraft.target.chat import Refused

LONGEST_GAP = 4  # lines


def chat_request(prompt: str, where: str, group: str, style: RequestStyle) -> Conversation:
    messages = [{"role": "user", "content": prompt}]
    if style.system_prompt:
        messages.insert(0, {"role": "system", "content": style.system_prompt})
    return Conversation(messages, where, group)


def around_gap(lines: list[str], body: range, most: int, lots: random.Random) -> tuple[str, str]:
    """The code before a cursor in the body, and after the few lines that are left to type."""
    row = lots.choice(body)
    end = min(body.stop, row + lots.randint(1, LONGEST_GAP))
    cursor = lots.choice([0, lots.randint(0, len(lines[row]))])
    # No more lines than characters can fit.
    prefix = "\n".join([*lines[max(0, row - most) : row], lines[row][:cursor]])
    suffix = "\n".join(["", *lines[end : end + most]])
    if len(prefix) > most:
        prefix = prefix[-most:].split("\n", 1)[-1]
    if len(suffix) > most // 2:
        suffix = suffix[: most // 2].rpartition("\n")[0] or "\n"
    return prefix, suffix


@dataclass(frozen=True)
class SourceFile:
    """Lots are seeded by content, so that code which has not changed gives the same request."""

    path: Path
    name: str  # as requests call it
    style: RequestStyle

    @property
    def group(self) -> str:
        """A file and its commits stay on one side of the validation split, edited or not."""
        return digest(self.name)

    def request(self, values: Values, where: str, lots: random.Random) -> Iterator[Conversation]:
        language = language_of(self.path)
        own = {"path": self.name, "language": language, "tag": fence_tag(language)}
        if prompt := draw_request(self.style.kinds, values | own, lots):
            yield chat_request(prompt, where, self.group, self.style)

    def about_piece(self, piece: Piece, lines: list[str]) -> Iterator[Conversation]:
        lots = random.Random(digest(piece.values))
        where = f"{self.path} line {piece.start + 1}"
        if lots.random() < self.style.infill_share and piece.body:
            prefix, suffix = around_gap(lines, piece.body, self.style.max_code_chars, lots)
            if prefix.strip():
                messages = [{"role": "user", "content": prefix}]
                yield Conversation(messages, where, self.group, is_completion=True, suffix=suffix)
                return
        yield from self.request(piece.values, where, lots)


def holds_secret(change: Change, values: Values) -> bool:
    """One that was taken out of a file is still in its history."""
    lines = change.diff.split("\n")
    old = "\n".join(line[1:] for line in lines if not line.startswith("+"))
    new = "\n".join(line[1:] for line in lines if not line.startswith("-"))
    if any(SECRET.search(text) for text in (old, new, *values.values())):
        return True
    # Only a key's first line tells what it is, and that may stand outside the quoted ones.
    return re.search(PRIVATE_KEY, change.before) is not None


def readable_code(paths: list[Path], skips: Skips) -> Iterator[tuple[Path, str]]:
    for path in paths:
        try:
            code = read_code(path)
        except Refused as error:
            skips.add(str(path), str(error))
        else:
            skips.records += 1
            yield path, code


def repository_conversations(
    folder: Path, paths: list[Path], style: RequestStyle, skips: Skips
) -> Iterator[Conversation]:
    if not style.is_short(folder):
        yield from assistant_requests(folder, paths, style, skips)
        return
    for path, code in readable_code(paths, skips):
        group = digest(code)
        for line, prompt in short_requests(code, language_of(path), style.raw):
            yield chat_request(prompt, f"{path} line {line}", group, style)


def assistant_requests(
    folder: Path, paths: list[Path], style: RequestStyle, skips: Skips
) -> Iterator[Conversation]:
    """One for each function or excerpt, and then one for each file of each small commit."""
    files: dict[Path, SourceFile] = {}
    contents = set()
    for path, code in readable_code(paths, skips):
        content = digest(code)
        if content in contents:  # a copy
            continue
        contents.add(content)
        file = files[path] = SourceFile(path, path.relative_to(folder).as_posix(), style)
        lines = code.split("\n")
        for piece in file_pieces(code, path, style.max_code_chars):
            yield from file.about_piece(piece, lines)

    if not files or not style.uses_commits:
        return
    for change in changes_in(folder, files):
        values = change_values(change, style.max_code_chars)
        where = f"{change.path} commit {change.commit}"
        if holds_secret(change, values):
            skips.add(where, HOLDS_SECRET)
        else:
            yield from files[change.path].request(values, where, random.Random(digest(values)))
