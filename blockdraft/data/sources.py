"""Whatever --data names, read into conversations."""

import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from blockdraft.config import ColumnSettings
from blockdraft.console import note
from blockdraft.data.conversations import PROMPT_COLUMNS, NoPrompt, conversation_of, find
from blockdraft.data.example import Conversation, Skips
from blockdraft.data.records import DATA_SUFFIXES, Record, file_records, hub_records, suffix
from blockdraft.data.repository import LANGUAGES, code_conversations, walk
from blockdraft.errors import InputError
from blockdraft.model.chat import Refused

STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
# Not every Python ships these, and they are test suites and tables more than code.
STANDARD_LIBRARY_EXTRAS = frozenset({"test", "tests", "idlelib", "lib2to3", "encodings"})
HUB_DATASET = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){0,2}")
UNKNOWN_RECORDS = 100  # this many in a row from the start, and the rest is not worth reading


def is_remote(source: str) -> bool:
    """Whether a source is a hub dataset. One that is neither that nor here is refused."""
    path = Path(source).expanduser()
    if source and path.exists():
        return False
    is_file = suffix(path) in (*DATA_SUFFIXES, *LANGUAGES, ".txt")
    if is_file or not HUB_DATASET.fullmatch(source):
        raise InputError(f"{source!r} does not exist. Name a file, a folder or a hub dataset.")
    return True


def parse(
    source: object, records: Iterable[Record], columns: ColumnSettings, skips: Skips
) -> Iterator[Conversation]:
    unknown: list[Record] = []  # held back until it is clear that the columns are not at fault
    known = False
    for where, record in records:
        try:
            yield conversation_of(record, where, columns)
            known = True
        except NoPrompt:
            unknown.append((where, record))
            if not known and len(unknown) >= UNKNOWN_RECORDS:
                break
        except Refused as error:
            skips.add(where, str(error))
    if unknown and not known:
        names = ", ".join(map(str, unknown[0][1]))[:300]
        raise InputError(
            f"{source} has no known prompt column; it has: {names}. Name one with --prompt-column."
        )
    for where, _ in unknown:
        skips.add(where, "it has no prompt")


def read_file(
    path: Path, columns: ColumnSettings, raw: bool, skips: Skips
) -> Iterator[Conversation]:
    if path.suffix.lower() in LANGUAGES:
        return code_conversations(path, raw, skips)

    def is_header(cells: list[str]) -> bool:
        return find(cells, columns.prompt_column, PROMPT_COLUMNS) is not None

    return parse(path, file_records(path, is_header, skips), columns, skips)


def files_in(folder: Path) -> list[Path]:
    """A folder's source code, or its data files if it has no code."""
    is_standard = folder.resolve() == STANDARD_LIBRARY.resolve()
    files = list(walk(folder, STANDARD_LIBRARY_EXTRAS if is_standard else frozenset()))
    code = [path for path in files if path.suffix.lower() in LANGUAGES]
    tables = [path for path in files if suffix(path) in DATA_SUFFIXES]
    # Beside other files, plain JSON is their metadata.
    logs = [path for path in tables if path.suffix.lower() != ".json"]
    if code and logs:
        note(
            f"Warning: {folder} is read as source code, without its {len(logs):,} data files such "
            f"as {logs[0]}. Name those with --data if they hold prompts."
        )
    return code or logs or tables


def read_source(
    source: str, columns: ColumnSettings, raw: bool, skips: Skips
) -> Iterator[Conversation]:
    path, skipped = Path(source).expanduser(), skips.counts.total()
    if is_remote(source):
        found = parse(source, hub_records(source), columns, skips)
    else:
        files = files_in(path) if path.is_dir() else [path]
        found = (each for file in files for each in read_file(file, columns, raw, skips))
    if (first := next(found, None)) is None:
        kind = "usable records" if skips.counts.total() > skipped else "records"
        if path.is_dir():
            kind += " or source code"
        raise InputError(f"{source} holds no {kind}. Name a source with prompts or code in it.")
    yield first
    yield from found
