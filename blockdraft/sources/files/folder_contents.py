"""Whether a folder is a repository or holds logs, and which of its files are then read."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from blockdraft.console import note
from blockdraft.sources.code.code_files import is_code, may_be_code
from blockdraft.sources.conversations import (
    ANSWER_COLUMNS,
    LIST_COLUMNS,
    PROMPT_COLUMNS,
    find_column,
)
from blockdraft.sources.example import Skips
from blockdraft.sources.fields import Fields, fields_of, has_any
from blockdraft.sources.files.compression import unpacked_name
from blockdraft.sources.files.data_files import DATA_SUFFIXES, file_records
from blockdraft.sources.files.folders import walk
from blockdraft.sources.files.text_files import UnusableFile
from blockdraft.sources.records import suffix

ROTATED_JSON = re.compile(r"\.(jsonl|ndjson|json)[._-]\d[\d._T-]*$")
LOG = re.compile(r"\.log([._-]\d[\d._T-]*)?$")
METADATA = re.compile(r"(readme|licen[sc]e).*|(state|dataset_\w+)\.json", re.IGNORECASE)
BUILD_FILES = (
    "build.gradle",
    "build.gradle.kts",
    "Cargo.toml",
    "CMakeLists.txt",
    "composer.json",
    "Gemfile",
    "go.mod",
    "package.json",
    "pom.xml",
    "pyproject.toml",
    "setup.py",
)
FEW_SCRIPTS = 3
PROBED_FILES = 20
PROBED_ROWS = 200
COUNT = re.compile(r"[\d,.]+")

HoldsPrompts = Callable[[Path], bool]


class FolderContents(NamedTuple):
    paths: list[Path]
    is_code: bool


def is_structured(path: Path) -> bool:
    return suffix(path) in DATA_SUFFIXES or bool(ROTATED_JSON.search(unpacked_name(path.name)))


def is_log(path: Path) -> bool:
    return bool(LOG.search(unpacked_name(path.name)))


def is_doubtful(path: Path) -> bool:
    """A plain .json file is often settings or metadata, and a .log file often free text."""
    return path.suffix.lower() == ".json" or is_log(path)


def candidates_among(files: list[Path]) -> list[Path]:
    return [path for path in files if is_structured(path) or is_log(path)]


def first_rows(path: Path) -> Iterator[Fields]:
    """Quietly: the file's faults are reported if it comes to be read."""

    def score(cells: list[str]) -> int:
        return 1 if find_column(cells, None, PROMPT_COLUMNS) else 0

    with suppress(UnusableFile):
        for _, value in islice(file_records(path, score, Skips(quiet=True)), PROBED_ROWS):
            yield fields_of(value) if isinstance(value, dict) else {}


def is_usage_report(path: Path) -> bool:
    """Its `input` counts tokens."""
    has_counts = False
    for row in first_rows(path):
        if find_column(row, None, PROMPT_COLUMNS) != "input":
            return False
        if row["input"] != "":
            if not COUNT.fullmatch(str(row["input"])):
                return False
            has_counts = True
    return has_counts


def is_settings(path: Path) -> bool:
    """One object, with a line such as "prompt": "You are helpful" and no answer."""
    if path.suffix.lower() != ".json":
        return False
    rows = list(islice(first_rows(path), 2))
    if len(rows) != 1 or has_any(rows[0], *LIST_COLUMNS, *ANSWER_COLUMNS):
        return False
    column = find_column(rows[0], None, PROMPT_COLUMNS)
    return column is not None and isinstance(rows[0][column], str)


def without_side_files(data: list[Path], holds_prompts: HoldsPrompts) -> list[Path]:
    """Reports and settings lie beside logs, and have columns with the names of prompts."""
    if len(data) < 2:
        return data
    data = [path for path in data if not is_usage_report(path)] or data
    settings = set(filter(is_settings, data))
    if settings and any(holds_prompts(path) for path in data if not is_doubtful(path)):
        return [path for path in data if path not in settings]
    return data


def data_among(files: list[Path], holds_prompts: HoldsPrompts) -> list[Path]:
    """The doubtful files must show a prompt, unless the folder has one kind of them alone."""
    candidates = candidates_among(files)
    if not candidates:
        return [path for path in files if suffix(path) == ".txt"]
    if all(map(is_log, candidates)) or all(path.suffix == ".json" for path in candidates):
        return candidates
    data = [path for path in candidates if not is_doubtful(path) or holds_prompts(path)]
    return without_side_files(data, holds_prompts) or candidates


def code_among(files: list[Path]) -> list[Path]:
    """The files of listed languages, and of one more suffix if it outnumbers those and the data."""
    listed = [path for path in files if is_code(path)]
    structured = [path for path in files if is_structured(path)]
    logs = [path for path in files if is_log(path)]
    texts = [path for path in files if suffix(path) == ".txt"]
    likeliest_data = [path for path in structured if not is_doubtful(path)]
    data_count = len(likeliest_data or structured or logs or texts)
    others = set(files) - {*listed, *structured, *logs, *texts}
    unlisted = Counter(path.suffix for path in files if path in others and may_be_code(path))
    if not unlisted:
        return listed
    commonest, count = unlisted.most_common(1)[0]
    if count <= max(len(listed), data_count):
        return listed
    return [path for path in files if is_code(path) or path.suffix == commonest]


def total_size(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def is_in_repository(folder: Path) -> bool:
    folder = folder.resolve()
    return any((each / ".git").exists() for each in (folder, *folder.parents))


def may_hold_logs(folder: Path, code: list[Path]) -> bool:
    """A project's fixtures look like logs, however many they are, so its other marks decide."""
    if any((folder / name).exists() for name in BUILD_FILES):
        return False
    return len(code) <= FEW_SCRIPTS or not is_in_repository(folder)


def logs_outweigh(code: list[Path], files: list[Path], holds_prompts: HoldsPrompts) -> bool:
    """By their number, or by their size against a few scripts."""
    candidates = candidates_among(files)
    is_few = len(code) <= FEW_SCRIPTS
    if not candidates or (len(candidates) < len(code) and not is_few):
        return False
    # The largest, since the small ones are often metadata.
    probed = sorted(candidates, key=lambda path: -path.stat().st_size)[:PROBED_FILES]
    logs = [path for path in probed if holds_prompts(path)]
    estimated_count = len(candidates) * len(logs) / len(probed)
    return estimated_count >= len(code) or (is_few and total_size(logs) > total_size(code))


def without_copies(paths: list[Path]) -> list[Path]:
    """Links may lead to the same file, as two snapshots in the Hugging Face cache do."""
    first_of: dict[Path, Path] = {}
    for path in sorted(paths, key=Path.is_symlink):
        first_of.setdefault(path.resolve(), path)
    kept = set(first_of.values())
    return [path for path in paths if path in kept]


def warn_of_unread(folder: Path, read_as: str, unread: list[Path], unread_kind: str) -> None:
    if unread:
        note(
            f"Warning: {folder} is read as {read_as}, without its {len(unread):,} {unread_kind} "
            f"files such as {unread[0]}. Name those with --data if they hold prompts."
        )


def code_contents(
    folder: Path, code: list[Path], files: list[Path], holds_prompts: HoldsPrompts
) -> FolderContents:
    candidates = candidates_among(files)
    unread = [path for path in candidates if not is_doubtful(path)]
    # Logs whose only column is as vague as `input` do not outweigh even one script.
    is_mostly_data = len(code) <= FEW_SCRIPTS and len(candidates) > len(code)
    may_be_logs = is_mostly_data and may_hold_logs(folder, code)
    if not unread and (may_be_logs or logs_outweigh(code, files, holds_prompts)):
        unread = candidates
    warn_of_unread(folder, "source code", unread, "data")
    return FolderContents(code, is_code=True)


def data_contents(folder: Path, files: list[Path], holds_prompts: HoldsPrompts) -> FolderContents:
    data = without_copies(data_among(files, holds_prompts))
    read = {path.resolve() for path in data}
    others = [path for path in files if path.resolve() not in read]
    if data:
        unread = sorted(path for path in others if not METADATA.fullmatch(path.name))
        warn_of_unread(folder, "data", unread, "other")
    return FolderContents(data, is_code=False)


def folder_contents(
    folder: Path, skips: Skips, left_out: frozenset[str], holds_prompts: HoldsPrompts
) -> FolderContents:
    """A folder's source code, or else its data files."""
    code_skips = Skips(quiet=True)  # each walk's skips count only if its files are read
    files = list(walk(folder, code_skips, left_out))
    code = code_among(files)
    if not code or may_hold_logs(folder, code):
        data_skips = Skips(quiet=True)
        all_files = list(walk(folder, data_skips, for_data=True))
        if not code or logs_outweigh(code, all_files, holds_prompts):
            report(data_skips, skips)
            return data_contents(folder, all_files, holds_prompts)
    report(code_skips, skips)
    return code_contents(folder, code, files, holds_prompts)


def report(walked: Skips, skips: Skips) -> None:
    skips.counts.update(walked.counts)
    if walked.first:
        note(f"Warning: skipped {walked.first}.")
