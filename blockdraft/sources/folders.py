"""Which files of a folder are its owner's to read."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from blockdraft.console import note
from blockdraft.sources.code_files import is_code, may_be_code
from blockdraft.sources.example import Skips
from blockdraft.sources.records import DATA_SUFFIXES, suffix
from blockdraft.sources.text_files import open_text

VENDORED = {
    "3rdparty",
    "_vendor",
    "bower_components",
    "dist-packages",
    "extern",
    "node_modules",
    "pods",
    "site-packages",
    "third-party",
    "third_party",
    "thirdparty",
    "vendor",
    "vendored",
    "vendors",
}
# These mark a virtual environment, a conda environment and one of our run folders.
GENERATED_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", "data/shard-*.arrow")
ROTATED_JSONL = re.compile(r"\.(jsonl|ndjson)[._-]\d[\d._T-]*(\.gz)?$")
LOG = re.compile(r"\.log([._-]\d[\d._T-]*)?(\.gz)?$")
METADATA = re.compile(r"(readme|licen[sc]e).*|(state|dataset_\w+)\.json", re.IGNORECASE)


class IgnoreFile(NamedTuple):
    folder: Path  # its patterns are relative to this
    patterns: GitIgnoreSpec


class FolderContents(NamedTuple):
    paths: list[Path]
    is_code: bool


def ignore_files_in(folder: Path) -> list[IgnoreFile]:
    found = []
    for path in (folder / ".git/info/exclude", folder / ".gitignore"):
        if path.is_file() and os.access(path, os.R_OK):
            with open_text(path, "replace") as file:
                patterns = GitIgnoreSpec.from_lines(filter(is_valid_pattern, file))
            found.append(IgnoreFile(folder, patterns))
    return found


def is_valid_pattern(line: str) -> bool:
    """git passes over a line that it cannot parse, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def is_ignored(path: Path, ignore_files: list[IgnoreFile], is_folder: bool) -> bool:
    """As in git, the last file with a matching pattern decides."""
    for folder, patterns in reversed(ignore_files):
        name = path.relative_to(folder).as_posix()
        if is_folder:
            name += "/"
        verdict = patterns.check_file(name).include
        if verdict is not None:
            return verdict
    return False


def ignore_files_above(folder: Path) -> list[IgnoreFile]:
    """Those between the root of the enclosing repository and the folder, outermost first."""
    if (folder / ".git").exists():
        return []
    found: list[IgnoreFile] = []
    for parent in folder.parents:
        found = ignore_files_in(parent) + found
        if (parent / ".git").exists():
            # A user who names an ignored folder wants it read.
            return [] if is_ignored(folder, found, is_folder=True) else found
    return []


def walk(
    folder: Path, skips: Skips, left_out: frozenset[str] = frozenset(), use_gitignore: bool = True
) -> Iterator[Path]:
    """The folder's files in a fixed order, without the subfolders that `left_out` names."""
    root = folder.resolve()
    inherited = {folder: ignore_files_above(root) if use_gitignore else []}

    def is_wanted(path: Path, ignore_files: list[IgnoreFile], is_folder: bool) -> bool:
        if path.name.startswith("."):
            return False
        if is_folder and (path.name == "__pycache__" or path.name in left_out):
            return False
        if path.is_symlink():
            # A link within the folder loses nothing, as its file is read under its own name.
            if not Path(os.path.realpath(path)).is_relative_to(root):
                skips.counts["it is a link that leaves the folder"] += 1
            return False
        if is_ignored(root / path.relative_to(folder), ignore_files, is_folder):
            skips.counts[".gitignore lists it"] += 1
            return False
        if not is_folder:
            return path.is_file()
        if path.name.lower() in VENDORED:
            skips.counts["it is vendored code"] += 1
            return False
        return not is_generated_folder(path)

    def skip_unreadable(error: OSError) -> None:
        skips.add(str(error.filename), "it cannot be read")

    for parent_name, subfolders, files in os.walk(folder, onerror=skip_unreadable):
        parent = Path(parent_name)
        ignore_files = inherited.pop(parent)
        if use_gitignore:
            ignore_files = ignore_files + ignore_files_in(root / parent.relative_to(folder))
        # os.walk enters only the subfolders that stay in this list.
        subfolders[:] = sorted(
            name for name in subfolders if is_wanted(parent / name, ignore_files, is_folder=True)
        )
        for name in subfolders:
            inherited[parent / name] = ignore_files
        for name in sorted(files):
            if is_wanted(parent / name, ignore_files, is_folder=False):
                yield parent / name


def is_generated_folder(folder: Path) -> bool:
    return any(any(folder.glob(mark)) for mark in GENERATED_FOLDER_MARKS)


def data_among(files: list[Path]) -> list[Path]:
    """The files of the most likely kind of data that is present."""
    structured = [
        path for path in files if suffix(path) in DATA_SUFFIXES or ROTATED_JSONL.search(path.name)
    ]
    # Beside other data files, a plain .json file is often metadata.
    without_json = [path for path in structured if path.suffix.lower() != ".json"]
    logs = [path for path in files if LOG.search(path.name)]
    texts = [path for path in files if suffix(path) == ".txt"]
    return without_json or structured or logs or texts


def code_among(files: list[Path], data_count: int) -> list[Path]:
    """The files of listed languages, and of one more suffix if it outnumbers those and the data."""
    listed = [path for path in files if is_code(path)]
    unlisted = Counter(path.suffix for path in files if not is_code(path) and may_be_code(path))
    if not unlisted:
        return listed
    commonest, count = unlisted.most_common(1)[0]
    if count <= max(len(listed), data_count):
        return listed
    return [path for path in files if is_code(path) or path.suffix == commonest]


def warn_of_unread(folder: Path, read_as: str, unread: list[Path], unread_kind: str) -> None:
    if unread:
        note(
            f"Warning: {folder} is read as {read_as}, without its {len(unread):,} {unread_kind} "
            f"files such as {unread[0]}. Name those with --data if they hold prompts."
        )


def folder_contents(folder: Path, skips: Skips, left_out: frozenset[str]) -> FolderContents:
    """A folder's source code, or else its data files."""
    code_skips = Skips()  # these count only if the folder turns out to hold code
    files = list(walk(folder, code_skips, left_out))
    data = data_among(files)
    code = code_among(files, len(data))
    if code:
        skips.counts.update(code_skips.counts)
        # In a repository, .json and .txt files are seldom prompts.
        unread = [path for path in data if suffix(path) not in (".json", ".txt")]
        warn_of_unread(folder, "source code", unread, "data")
        return FolderContents(code, is_code=True)

    files = list(walk(folder, skips, use_gitignore=False))  # git is often told to ignore logs
    data = data_among(files)
    if data:
        others = sorted(set(files) - set(data))
        unread = [path for path in others if not METADATA.fullmatch(path.name)]
        warn_of_unread(folder, "data", unread, "other")
    return FolderContents(data, is_code=False)
