"""Which files of a folder are its owner's to read."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from blockdraft.data.example import Skips
from blockdraft.data.text_files import open_text

VENDORED = {
    *("node_modules", "bower_components", "site-packages", "dist-packages", "pods"),
    *("vendor", "vendors", "vendored", "_vendor", "extern"),
    *("third_party", "third-party", "thirdparty", "3rdparty"),
}
GENERATED_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", "data/shard-*.arrow")  # and our runs

Rules = list[tuple[Path, GitIgnoreSpec]]  # each with its folder; later ones override


def rules_in(folder: Path) -> Rules:
    rules = []
    for path in (folder / ".git/info/exclude", folder / ".gitignore"):
        if path.is_file() and os.access(path, os.R_OK):
            with open_text(path, "replace") as file:
                rules.append((folder, GitIgnoreSpec.from_lines(filter(is_pattern, file))))
    return rules


def is_pattern(line: str) -> bool:
    """git passes over a line that it cannot parse."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def is_ignored(path: Path, rules: Rules, is_folder: bool = False) -> bool:
    for folder, spec in reversed(rules):
        name = path.relative_to(folder).as_posix() + "/" * is_folder
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def rules_above(folder: Path) -> Rules:
    """Those of the repository around it. If they leave it out, the user's naming it wins."""
    rules: Rules = []
    for each in (folder, *folder.parents):
        rules = rules if each == folder else rules_in(each) + rules
        if (each / ".git").exists():
            return [] if is_ignored(folder, rules, is_folder=True) else rules
    return []


def walk(
    folder: Path, skips: Skips, left_out: frozenset[str] = frozenset(), ignoring: bool = True
) -> Iterator[Path]:
    """Files in a fixed order. A link within the folder adds nothing, as its file is read anyway."""
    root = folder.resolve()
    inherited = {folder: rules_above(root) if ignoring else []}

    def is_wanted(path: Path, rules: Rules, is_folder: bool) -> bool:
        reason = None
        if path.name.startswith(".") or (is_folder and path.name in {"__pycache__", *left_out}):
            return False
        if path.is_symlink():
            if Path(os.path.realpath(path)).is_relative_to(root):
                return False
            reason = "it is a link that leaves the folder"
        elif is_ignored(root / path.relative_to(folder), rules, is_folder):
            reason = ".gitignore lists it"
        elif is_folder and path.name.lower() in VENDORED:
            reason = "it is vendored code"
        elif is_folder and any(any(path.glob(mark)) for mark in GENERATED_FOLDER_MARKS):
            return False
        if reason:
            skips.counts[reason] += 1
        return reason is None and (is_folder or path.is_file())

    def unreadable(error: OSError) -> None:
        skips.add(str(error.filename), "it cannot be read")

    for name, folders, files in os.walk(folder, onerror=unreadable):
        parent = Path(name)
        rules = inherited.pop(parent)
        rules = rules + rules_in(root / parent.relative_to(folder)) if ignoring else rules
        folders[:] = sorted(each for each in folders if is_wanted(parent / each, rules, True))
        inherited |= {parent / each: rules for each in folders}
        yield from (parent / f for f in sorted(files) if is_wanted(parent / f, rules, False))
