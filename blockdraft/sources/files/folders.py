"""Which files of a folder are its owner's to read."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from blockdraft.sources.example import Skips
from blockdraft.sources.files.text_files import open_text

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


class IgnoreFile(NamedTuple):
    folder: Path  # its patterns are relative to this
    patterns: GitIgnoreSpec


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
    folder: Path, skips: Skips, left_out: frozenset[str] = frozenset(), for_data: bool = False
) -> Iterator[Path]:
    """The folder's files in a fixed order, without the subfolders that `left_out` names.

    `for_data` adds those that git ignores, as it often does logs, and links to files.
    """
    use_gitignore = not for_data
    root = folder.resolve()
    inherited = {folder: ignore_files_above(root) if use_gitignore else []}

    def is_wanted(path: Path, ignore_files: list[IgnoreFile], is_folder: bool) -> bool:
        if path.name.startswith("."):
            return False
        if is_folder and (path.name == "__pycache__" or path.name in left_out):
            return False
        if path.is_symlink() and not (for_data and path.is_file()):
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
