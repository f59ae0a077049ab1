"""Whatever --data names, read into conversations.

A source is a file, a folder or a hub dataset. Source code becomes requests in `code`. Data
becomes raw records in `files`, which are joined or unwrapped here where an export needs it, and
each record becomes a conversation in `conversations`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.console import note
from blockdraft.errors import InputError
from blockdraft.sources.batches import BatchOutputs, is_batch_output
from blockdraft.sources.code.code_files import LANGUAGES, is_code
from blockdraft.sources.code.repository import repository_conversations
from blockdraft.sources.code.request_style import STANDARD_LIBRARY, RequestStyle
from blockdraft.sources.columns import MAX_UNKNOWN_RECORDS, NO_PROMPT, AnswerColumn, Promptless
from blockdraft.sources.conversations import (
    ANSWER_COLUMNS,
    PROMPT_COLUMNS,
    REQUEST_COLUMNS,
    NoPrompt,
    conversation_of,
    find_column,
)
from blockdraft.sources.example import Conversation, Skips
from blockdraft.sources.exports import nested_rows
from blockdraft.sources.files.data_files import DATA_SUFFIXES, file_records
from blockdraft.sources.files.folder_contents import folder_contents
from blockdraft.sources.files.text_files import UnusableFile
from blockdraft.sources.records import Record, hub_records, suffix
from blockdraft.sources.shapes.sessions import join_and_split
from blockdraft.target.chat import Refused

# Not every Python ships these, and they are test suites and tables more than code.
STANDARD_LIBRARY_EXTRAS = frozenset({"test", "tests", "idlelib", "lib2to3", "encodings"})
HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){0,2}")
PROBED_RECORDS = 200
# Settings and translations have these keys too.
VAGUE_COLUMNS = ("input", "text")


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


@dataclass(frozen=True)
class Reader:
    columns: ColumnSettings
    style: RequestStyle
    skips: Skips
    group_by: str | None
    wants_next: Callable[[], bool]
    answer_column: AnswerColumn

    def source(self, source: str) -> Iterator[Conversation]:
        if is_remote(source):
            self.warn_of_unused_wording(source)
            return self.conversations(source, hub_records(source))
        path = Path(source).expanduser()
        if path.is_dir():
            return self.folder(path)
        if is_code(path):
            return self.code_files(path.parent, [path])
        return self.data_files([path])

    def warn_of_unused_wording(self, source: str | Path) -> None:
        if self.style.system_prompt or self.style.templates:
            note(
                "Warning: --system-prompt and --request-templates apply only to source code, "
                f"so the prompts of {source} stay as they are."
            )

    def folder(self, folder: Path) -> Iterator[Conversation]:
        is_standard_library = folder.resolve() == STANDARD_LIBRARY.resolve()
        left_out = STANDARD_LIBRARY_EXTRAS if is_standard_library else frozenset()
        contents = folder_contents(folder, self.skips, left_out, self.holds_prompts)
        if contents.is_code:
            return self.code_files(folder, contents.paths)
        return self.data_files(contents.paths)

    def code_files(self, folder: Path, paths: list[Path]) -> Iterator[Conversation]:
        for conversation in repository_conversations(folder, paths, self.style, self.skips):
            if self.wants_next():
                yield conversation

    def data_files(self, paths: list[Path]) -> Iterator[Conversation]:
        if paths:
            self.warn_of_unused_wording(paths[0])
        output_paths = self.batch_output_files(paths)
        batch = BatchOutputs(record for path in output_paths for record in self.records(path))
        refusals: list[UnusableFile] = []
        found_prompt = False
        for path in paths:
            if path in output_paths:
                continue
            records_before = self.skips.records
            try:
                yield from self.conversations(path, map(batch.join, self.records(path)))
            except UnusableFile as error:
                if len(paths) == 1:
                    raise
                self.skips.add(error.lost, error.reason)
                refusals.append(error)
            found_prompt = found_prompt or self.skips.records > records_before
        if refusals and not found_prompt:
            raise refusals[0]

    def batch_output_files(self, paths: list[Path]) -> list[Path]:
        """The files that hold a batch's results, if another file is left to hold its requests."""
        if len(paths) < 2:
            return []
        output_paths = []
        for path in paths:
            first = next(self.probe(path), None)
            if first is not None and is_batch_output(first.value):
                output_paths.append(path)
        return output_paths if len(output_paths) < len(paths) else []

    def probe(self, path: Path) -> Iterator[Record]:
        """A file's first records, quietly: its faults are reported if it comes to be read."""
        with suppress(UnusableFile):
            records = file_records(path, self.header_score, Skips(quiet=True))
            yield from islice(records, PROBED_RECORDS)

    def holds_prompts(self, path: Path) -> bool:
        records = self.regrouped(self.probe(path), Skips(quiet=True))
        return any(self.is_surely_prompt(value) for _, value in islice(records, PROBED_RECORDS))

    def is_surely_prompt(self, value: Any) -> bool:
        if not isinstance(value, dict):
            return False
        if is_batch_output(value):
            return True
        try:
            conversation = conversation_of(value, "", self.columns)
        except Refused:
            return False
        if self.columns.prompt_column or len(conversation.messages) > 1:
            return True
        return find_column(value, None, PROMPT_COLUMNS) not in VAGUE_COLUMNS

    def records(self, path: Path) -> Iterator[Record]:
        return file_records(path, self.header_score, self.skips)

    def header_score(self, cells: list[str]) -> int:
        if not find_column(cells, self.columns.prompt_column, PROMPT_COLUMNS + REQUEST_COLUMNS):
            return 0
        return 2 if find_column(cells, self.columns.answer_column, ANSWER_COLUMNS) else 1

    def regrouped(self, records: Iterable[Record], skips: Skips) -> Iterator[Record]:
        """One record for each conversation."""
        prompt_column = self.columns.prompt_column
        for record in join_and_split(records, skips, prompt_column):
            if rows := nested_rows(record.value, self.columns):
                items = (Record(f"{record.where}, item {n}", row) for n, row in enumerate(rows, 1))
                yield from join_and_split(items, skips, prompt_column)
            else:
                yield record

    def conversations(
        self, source: str | Path, records: Iterable[Record]
    ) -> Iterator[Conversation]:
        promptless = Promptless()
        found_prompt = False
        for where, value in self.regrouped(records, self.skips):
            is_wanted = self.wants_next()
            if found_prompt and not is_wanted:
                continue
            try:
                conversation = conversation_of(value, where, self.columns, self.group_by)
            except NoPrompt:
                if found_prompt:
                    self.skips.add(where, NO_PROMPT)
                    continue
                promptless.add(where, value)
                if promptless.unknown >= MAX_UNKNOWN_RECORDS:
                    break
            except Refused as error:
                self.skips.add(where, str(error))
            else:
                if not found_prompt:
                    promptless.report(self.skips)
                found_prompt = True
                self.answer_column.see(value)
                self.skips.records += 1
                if is_wanted:
                    yield conversation
        if promptless.count and not found_prompt:
            raise promptless.refusal(source)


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
    records_before = skips.records
    answer_column = AnswerColumn(source, columns.answer_column)
    reader = Reader(columns, style, skips, group_by, wants_next, answer_column)
    conversations = reader.source(source)
    first = next(conversations, None)
    if first is None and style.templates and skips.records > records_before:
        raise InputError(
            f"Nothing in {source} fills the placeholders of --request-templates. Add a template "
            "with {code} or {excerpt}; those of a commit need the git history."
        )
    if first is None:
        raise empty_source(source, skips.counts - skipped_before)
    yield first
    yield from conversations
    answer_column.check()
