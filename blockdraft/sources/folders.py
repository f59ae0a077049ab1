"""Which files of a folder are its owner's to read."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from blockdraft.console import note
from blockdraft.sources.code_files import is_code, may_be_code
from blockdraft.sources.example import Skips
from blockdraft.sources.records import DATA_SUFFIXES, suffix
from blockdraft.sources.text_files import open_text

VENDORED = {
    *("node_modules", "bower_components", "site-packages", "dist-packages", "pods"),
    *("vendor", "vendors", "vendored", "_vendor", "extern"),
    *("third_party", "third-party", "thirdparty", "3rdparty"),
}
GENERATED_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta", "data/shard-*.arrow")  # and our runs
ROTATED = re.compile(r"\.(jsonl|ndjson)[._-]\d[\d._T-]*(\.gz)?$")
LOG = re.compile(r"\.log([._-]\d[\d._T-]*)?(\.gz)?$")
METADATA = re.compile(r"(readme|licen[sc]e).*|(state|dataset_\w+)\.json", re.IGNORECASE)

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


def data_among(files: list[Path]) -> list[Path]:
    """The files of the first kind that is there. Beside tables, plain JSON is often metadata."""
    tables = [path for path in files if suffix(path) in DATA_SUFFIXES or ROTATED.search(path.name)]
    return (
        [path for path in tables if path.suffix.lower() != ".json"]
        or tables
        or [path for path in files if LOG.search(path.name)]
        or [path for path in files if suffix(path) == ".txt"]
    )


def contents(folder: Path, skips: Skips, left_out: frozenset[str]) -> tuple[list[Path], bool]:
    """Its source code, or else its data files, which git often ignores; and whether it is code."""
    passed = Skips()
    files = list(walk(folder, passed, left_out))
    code, data = [path for path in files if is_code(path)], data_among(files)
    # An unlisted language shows as a suffix that outnumbers the known code and the data.
    others = Counter(path.suffix for path in files if not is_code(path) and may_be_code(path))
    for ending, count in others.most_common(1):
        if count > max(len(code), len(data)):
            code = [path for path in files if is_code(path) or path.suffix == ending]
    if code:
        skips.counts.update(passed.counts)
        unread = [path for path in data if suffix(path) not in (".json", ".txt")]
    else:
        files = list(walk(folder, skips, ignoring=False))
        data = data_among(files)
        unread = [path for path in sorted({*files} - {*data}) if not METADATA.fullmatch(path.name)]
    if unread and (code or data):
        note(
            f"Warning: {folder} is read as {'source code' if code else 'data'}, without its "
            f"{len(unread):,} {'data' if code else 'other'} files such as {unread[0]}. "
            "Name those with --data if they hold prompts."
        )
    return code or data, bool(code)
