"""Whatever --data names, read into conversations.

A source is a file, a folder or a hub dataset. Source code becomes requests in `repository`. Data
becomes raw records in `records`, which are joined or unwrapped here where an export needs it, and
each record becomes a conversation in `conversations`.
"""

import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.errors import InputError
from blockdraft.sources.code_files import LANGUAGES, is_code
from blockdraft.sources.conversations import (
    ANSWER_COLUMNS,
    LIST_COLUMNS,
    PROMPT_COLUMNS,
    REQUEST_COLUMNS,
    NoPrompt,
    conversation_of,
    find_column,
    request_in,
)
from blockdraft.sources.example import Conversation, Skips
from blockdraft.sources.folders import folder_contents
from blockdraft.sources.messages import Fields, fields_of, has_any
from blockdraft.sources.records import DATA_SUFFIXES, Record, file_records, hub_records, suffix
from blockdraft.sources.repository import repository_conversations
from blockdraft.sources.request_style import RequestStyle
from blockdraft.target.chat import Refused

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# Not every Python ships these, and they are test suites and tables more than code.
STANDARD_LIBRARY_EXTRAS = frozenset({"test", "tests", "idlelib", "lib2to3", "encodings"})
HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){0,2}")
# If a file starts with this many records that have no prompt, its columns are at fault.
MAX_UNKNOWN_RECORDS = 100
WRAPPER_KEYS = ("data", "records", "rows", "items", "examples", "prompts", "requests")


def is_remote(source: str) -> bool:
    """Whether a source is a hub dataset. Raises if it is neither that nor a local path."""
    path = Path(source).expanduser()
    if source and path.exists():
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{source} is a pipe or a device. Save its content to a file.")
        return False
    looks_like_file = suffix(path) in (*DATA_SUFFIXES, *LANGUAGES, ".txt")
    if looks_like_file or not HUB_DATASET.fullmatch(source):
        raise InputError(f"{source!r:.200} does not exist. Name a file, a folder or a hub dataset.")
    return True


def column_cells(value: Any) -> Any:
    """pandas' `to_json` writes a column as an object whose keys are the row numbers."""
    if isinstance(value, dict) and all(key.isdigit() for key in value):
        return list(value.values())
    return value


def columns_to_rows(fields: Fields, prompt_column: str) -> list[Fields] | None:
    """The rows of an object that holds a whole table by column, or None for any other object."""
    if prompt_column in LIST_COLUMNS:  # its list is the turns of one conversation
        return None
    table = {name: column_cells(value) for name, value in fields.items()}
    if not all(isinstance(cells, list) for cells in table.values()):
        return None
    prompts = table[prompt_column]
    if any(len(cells) != len(prompts) for cells in table.values()):
        return None
    if not all(isinstance(prompt, str) for prompt in prompts):
        return None
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def nested_rows(value: Any, columns: ColumnSettings) -> list[Any] | None:
    """The records within an export that is one object, such as {"data": [...]}."""
    if not isinstance(value, dict):
        return None
    fields = fields_of(value)
    prompt_column = find_column(fields, columns.prompt_column, PROMPT_COLUMNS + REQUEST_COLUMNS)
    if prompt_column is not None:
        return columns_to_rows(fields, prompt_column)
    for key in WRAPPER_KEYS:
        if isinstance(fields.get(key), list):
            return fields[key]
    return None


def unwrap_exports(records: Iterable[Record], columns: ColumnSettings) -> Iterator[Record]:
    for record in records:
        if rows := nested_rows(record.value, columns):
            for number, row in enumerate(rows, 1):
                yield Record(f"{record.where}, item {number}", row)
        else:
            yield record


def is_batch_output(value: Any) -> bool:
    """OpenAI's Batch API keeps requests and results in separate files, linked by `custom_id`."""
    if not isinstance(value, dict):
        return False
    fields = fields_of(value)
    has_prompt = bool(request_in(fields)) or has_any(fields, "messages", "prompt")
    return "custom_id" in fields and has_any(fields, "response", "error") and not has_prompt


def repeated_id(where: str) -> InputError:
    return InputError(f"{where} repeats a custom_id. Give each batch a folder of its own.")


class BatchOutputs:
    """The results of a batch, to be joined to its requests."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.results: dict[str, Fields] = {}
        self.joined_ids: set[str] = set()
        for where, value in records:
            if not is_batch_output(value):
                continue
            fields = fields_of(value)
            custom_id = str(fields["custom_id"])
            if custom_id in self.results:
                raise repeated_id(where)
            self.results[custom_id] = fields

    def join(self, record: Record) -> Record:
        if not self.results or not isinstance(record.value, dict):
            return record
        fields = fields_of(record.value)
        if "custom_id" not in fields:
            return record
        custom_id = str(fields["custom_id"])
        if custom_id in self.joined_ids:
            raise repeated_id(record.where)
        self.joined_ids.add(custom_id)
        return Record(record.where, self.results.get(custom_id, {}) | fields)


def no_prompt_column(source: str | Path, first_record: Fields) -> InputError:
    if is_batch_output(first_record):
        return InputError(
            f"{source} holds a batch's answers without their requests. "
            "Name a folder with both files."
        )
    names = ", ".join(map(str, first_record))
    return InputError(
        f"{source} has no known prompt column; it has: {names:.300}. Name one with --prompt-column."
    )


@dataclass(frozen=True)
class Reader:
    columns: ColumnSettings
    style: RequestStyle
    skips: Skips
    group_by: str | None
    wants_next: Callable[[], bool]

    def source(self, source: str) -> Iterator[Conversation]:
        if is_remote(source):
            return self.conversations(source, hub_records(source))
        path = Path(source).expanduser()
        if path.is_dir():
            return self.folder(path)
        if is_code(path):
            return self.code_files(path.parent, [path])
        return self.data_files([path])

    def folder(self, folder: Path) -> Iterator[Conversation]:
        is_standard_library = folder.resolve() == STANDARD_LIBRARY.resolve()
        left_out = STANDARD_LIBRARY_EXTRAS if is_standard_library else frozenset()
        contents = folder_contents(folder, self.skips, left_out)
        if contents.is_code:
            return self.code_files(folder, contents.paths)
        return self.data_files(contents.paths)

    def code_files(self, folder: Path, paths: list[Path]) -> Iterator[Conversation]:
        for conversation in repository_conversations(folder, paths, self.style, self.skips):
            if self.wants_next():
                yield conversation

    def data_files(self, paths: list[Path]) -> Iterator[Conversation]:
        output_paths = self.batch_output_files(paths)
        batch = BatchOutputs(record for path in output_paths for record in self.records(path))
        for path in paths:
            if path not in output_paths:
                yield from self.conversations(path, map(batch.join, self.records(path)))

    def batch_output_files(self, paths: list[Path]) -> list[Path]:
        """The files that hold a batch's results, if another file is left to hold its requests."""
        if len(paths) < 2:
            return []
        output_paths = []
        for path in paths:
            # Quiet, since the file is read again and its skips are counted then.
            first = next(file_records(path, self.header_score, Skips(quiet=True)), None)
            if first is not None and is_batch_output(first.value):
                output_paths.append(path)
        return output_paths if len(output_paths) < len(paths) else []

    def records(self, path: Path) -> Iterator[Record]:
        return file_records(path, self.header_score, self.skips)

    def header_score(self, cells: list[str]) -> int:
        if not find_column(cells, self.columns.prompt_column, PROMPT_COLUMNS + REQUEST_COLUMNS):
            return 0
        return 2 if find_column(cells, self.columns.answer_column, ANSWER_COLUMNS) else 1

    def conversations(
        self, source: str | Path, records: Iterable[Record]
    ) -> Iterator[Conversation]:
        # Records without a prompt are reported last. If no record has one, a single error that
        # lists the columns is of more use than a warning for each.
        without_prompt: list[str] = []
        first_without_prompt = None
        found_prompt = False
        for where, value in unwrap_exports(records, self.columns):
            is_wanted = self.wants_next()
            if found_prompt and not is_wanted:
                continue
            try:
                conversation = conversation_of(value, where, self.columns, self.group_by)
            except NoPrompt:
                if first_without_prompt is None:
                    first_without_prompt = value
                without_prompt.append(where)
                if not found_prompt and len(without_prompt) >= MAX_UNKNOWN_RECORDS:
                    break
            except Refused as error:
                self.skips.add(where, str(error))
            else:
                found_prompt = True
                self.skips.records += 1
                if is_wanted:
                    yield conversation
        if first_without_prompt is not None and not found_prompt:
            raise no_prompt_column(source, first_without_prompt)
        for where in without_prompt:
            self.skips.add(where, "it has no prompt")


def empty_source(source: str, skipped: Counter[str]) -> InputError:
    missing = "records or source code" if Path(source).expanduser().is_dir() else "records"
    if skipped:
        reason, _ = skipped.most_common(1)[0]
        missing = f"usable {missing} (skipped as {reason})"
    return InputError(f"{source} holds no {missing}. Name a source with prompts or code in it.")


def read_source(
    source: str,
    columns: ColumnSettings,
    style: RequestStyle,
    skips: Skips,
    group_by: str | None = None,
    wants_next: Callable[[], bool] = lambda: True,
) -> Iterator[Conversation]:
    """Streams a source's conversations, and raises if it has none.

    `style` applies to source code. `group_by` names the field that labels the conversations.
    `wants_next` is asked before each record, and may spare the work of understanding it.
    """
    skipped_before = skips.counts.copy()  # several sources may share one count
    conversations = Reader(columns, style, skips, group_by, wants_next).source(source)
    first = next(conversations, None)
    if first is None:
        raise empty_source(source, skips.counts - skipped_before)
    yield first
    yield from conversations
