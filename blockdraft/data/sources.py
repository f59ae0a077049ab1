"""Whatever --data names, read into conversations."""

import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from blockdraft.config import ColumnSettings
from blockdraft.console import note
from blockdraft.data.batch_files import BatchOutputs, is_batch_output
from blockdraft.data.code_files import LANGUAGES, is_code, may_be_code
from blockdraft.data.conversations import (
    PROMPT_COLUMNS,
    REQUEST_COLUMNS,
    NoPrompt,
    conversation_of,
    find,
)
from blockdraft.data.example import Conversation, Skips
from blockdraft.data.folders import walk
from blockdraft.data.messages import columns_of
from blockdraft.data.records import DATA_SUFFIXES, Record, file_records, hub_records, suffix
from blockdraft.data.repository import code_conversations
from blockdraft.errors import InputError
from blockdraft.model.chat import Refused

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# Not every Python ships these, and they are test suites and tables more than code.
STANDARD_LIBRARY_EXTRAS = frozenset({"test", "tests", "idlelib", "lib2to3", "encodings"})
HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){0,2}")
UNKNOWN_RECORDS = 100  # this many in a row from the start, and the rest is not worth reading
WRAPPERS = ("data", "records", "rows", "items", "examples", "prompts", "requests")
ROTATED_LOG = re.compile(r"\.(jsonl|ndjson)[.-][\d-]+(\.gz)?$")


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


def unwrapped(records: Iterable[Record], columns: ColumnSettings) -> Iterator[Record]:
    """An export may hold its records in a list under one key."""
    for where, record in records:
        fields = columns_of(record) if isinstance(record, dict) else {}
        inner = next((fields[key] for key in WRAPPERS if isinstance(fields.get(key), list)), None)
        if inner is None or find(fields, columns.prompt_column, PROMPT_COLUMNS + REQUEST_COLUMNS):
            yield where, record
        else:
            yield from ((f"{where}, item {n}", each) for n, each in enumerate(inner, 1))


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
        def is_header(cells: list[str]) -> bool:
            known = PROMPT_COLUMNS + REQUEST_COLUMNS
            return find(cells, self.columns.prompt_column, known) is not None

        return file_records(path, is_header, skips)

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
        """Its source code, or its data files if it has no code. Logs are often ignored by git."""
        is_standard, passed = folder.resolve() == STANDARD_LIBRARY.resolve(), Skips()
        own = list(walk(folder, passed, STANDARD_LIBRARY_EXTRAS if is_standard else frozenset()))
        code, files = [path for path in own if is_code(path)], own
        if not code:
            files = list(walk(folder, passed_data := Skips(), ignoring=False))
        tables = [p for p in files if suffix(p) in DATA_SUFFIXES or ROTATED_LOG.search(p.name)]
        # Beside other files, plain JSON is their metadata.
        logs = [path for path in tables if path.suffix.lower() != ".json"]
        # An unlisted language shows as a suffix that outnumbers the known code and the data.
        others = Counter(p.suffix for p in own if not is_code(p) and may_be_code(p))
        for ending, count in others.most_common(1):
            if count > max(len(code), len(tables)):
                code = [path for path in own if is_code(path) or path.suffix == ending]
        self.skips.counts.update((passed if code else passed_data).counts)
        if code and logs:
            note(
                f"Warning: {folder} is read as source code, without its {len(logs):,} data files "
                f"such as {logs[0]}. Name those with --data if they hold prompts."
            )
        if code:
            return self.code_files(code)
        return self.data_files(logs or tables or [p for p in files if suffix(p) == ".txt"])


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
