"""Whatever --data names, read into conversations."""

import re
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.errors import InputError
from blockdraft.sources.batch_files import BatchOutputs, is_batch_output
from blockdraft.sources.code_files import LANGUAGES, is_code
from blockdraft.sources.conversations import (
    ANSWER_COLUMNS,
    LIST_COLUMNS,
    PROMPT_COLUMNS,
    REQUEST_COLUMNS,
    NoPrompt,
    conversation_of,
    find_column,
)
from blockdraft.sources.example import Conversation, Skips
from blockdraft.sources.folders import folder_contents
from blockdraft.sources.messages import Fields, fields_of
from blockdraft.sources.records import DATA_SUFFIXES, Record, file_records, hub_records, suffix
from blockdraft.sources.repository import code_conversations
from blockdraft.target.chat import Refused

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# Not every Python ships these, and they are test suites and tables more than code.
STANDARD_LIBRARY_EXTRAS = frozenset({"test", "tests", "idlelib", "lib2to3", "encodings"})
HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){0,2}")
UNKNOWN_RECORDS = 100  # this many in a row from the start, and the rest is not worth reading
WRAPPERS = ("data", "records", "rows", "items", "examples", "prompts", "requests")


def is_remote(source: str) -> bool:
    """Whether a source is a hub dataset. One that is neither that nor here is refused."""
    path = Path(source).expanduser()
    if source and path.exists():
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{source} is a pipe or a device. Save its content to a file.")
        return False
    is_file = suffix(path) in (*DATA_SUFFIXES, *LANGUAGES, ".txt")
    if is_file or not HUB_DATASET.fullmatch(source):
        raise InputError(f"{source!r:.200} does not exist. Name a file, a folder or a hub dataset.")
    return True


def rows_of(fields: Fields, columns: ColumnSettings) -> list[Any] | None:
    """The records within an export: a list under one key, or a list or numbered object a column."""
    column = find_column(fields, columns.prompt_column, PROMPT_COLUMNS + REQUEST_COLUMNS)
    if column is None:
        return next((fields[key] for key in WRAPPERS if isinstance(fields.get(key), list)), None)
    cells = [
        [*each.values()] if isinstance(each, dict) and all(map(str.isdigit, each)) else each
        for each in fields.values()
    ]
    if not all(isinstance(each, list) for each in cells) or len({*map(len, cells)}) > 1:
        return None
    prompts = cells[[*fields].index(column)]
    if column in LIST_COLUMNS or not prompts or not all(isinstance(p, str) for p in prompts):
        return None
    return [dict(zip(fields, row, strict=True)) for row in zip(*cells, strict=True)]


def unwrapped(records: Iterable[Record], columns: ColumnSettings) -> Iterator[Record]:
    for where, record in records:
        if isinstance(record, dict) and (rows := rows_of(fields_of(record), columns)):
            yield from (Record(f"{where}, item {n}", each) for n, each in enumerate(rows, 1))
        else:
            yield Record(where, record)


@dataclass(frozen=True)
class Reader:
    columns: ColumnSettings
    raw: bool
    skips: Skips
    group_by: str | None

    def parse(self, source: object, records: Iterable[Record]) -> Iterator[Conversation]:
        unknown: list[str] = []  # held back until it is clear that the columns are not at fault
        known, first = False, None
        for where, record in unwrapped(records, self.columns):
            try:
                conversation = conversation_of(record, where, self.columns, self.group_by)
            except NoPrompt:
                first = record if first is None else first
                unknown.append(where)
                if not known and len(unknown) >= UNKNOWN_RECORDS:
                    break
            except Refused as error:
                self.skips.add(where, str(error))
            else:
                known = True
                self.skips.records += 1
                yield conversation
        if first is not None and not known:
            if is_batch_output(first):
                raise InputError(
                    f"{source} holds a batch's answers without their requests. "
                    "Name a folder with both files."
                )
            raise InputError(
                f"{source} has no known prompt column; it has: {', '.join(map(str, first)):.300}. "
                "Name one with --prompt-column."
            )
        for where in unknown:
            self.skips.add(where, "it has no prompt")

    def records(self, path: Path, skips: Skips) -> Iterator[Record]:
        def score(cells: list[str]) -> int:
            if not find_column(cells, self.columns.prompt_column, PROMPT_COLUMNS + REQUEST_COLUMNS):
                return 0
            return 2 if find_column(cells, self.columns.answer_column, ANSWER_COLUMNS) else 1

        return file_records(path, score, skips)

    def data_files(self, paths: list[Path]) -> Iterator[Conversation]:
        def is_output(path: Path) -> bool:
            return is_batch_output(next(self.records(path, Skips(quiet=True)), ("", None))[1])

        outputs = [path for path in paths if paths[1:] and is_output(path)]
        outputs = outputs if len(outputs) < len(paths) else []
        batch = BatchOutputs(each for path in outputs for each in self.records(path, self.skips))
        for path in (path for path in paths if path not in outputs):
            yield from self.parse(path, batch.joined(self.records(path, self.skips)))

    def code_files(self, paths: list[Path]) -> Iterator[Conversation]:
        return (each for path in paths for each in code_conversations(path, self.raw, self.skips))

    def folder(self, folder: Path) -> Iterator[Conversation]:
        is_standard = folder.resolve() == STANDARD_LIBRARY.resolve()
        left_out = STANDARD_LIBRARY_EXTRAS if is_standard else frozenset()
        contents = folder_contents(folder, self.skips, left_out)
        if contents.is_code:
            return self.code_files(contents.paths)
        return self.data_files(contents.paths)


def read_source(
    source: str, columns: ColumnSettings, raw: bool, skips: Skips, group_by: str | None = None
) -> Iterator[Conversation]:
    reader, skipped = Reader(columns, raw, skips, group_by), skips.counts.copy()
    path = None if is_remote(source) else Path(source).expanduser()
    if path is None:
        found = reader.parse(source, hub_records(source))
    elif path.is_dir():
        found = reader.folder(path)
    else:
        found = (reader.code_files if is_code(path) else reader.data_files)([path])
    if (first := next(found, None)) is None:
        reasons = (skips.counts - skipped).most_common(1)
        kind = "records or source code" if path and path.is_dir() else "records"
        kind = f"usable {kind} (skipped as {reasons[0][0]})" if reasons else kind
        raise InputError(f"{source} holds no {kind}. Name a source with prompts or code in it.")
    yield first
    yield from found
