"""The small commits of a git repository, each as a change that someone asked for.

libgit2 reads the history, so none of the repository's hooks or configured programs runs.
"""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pygit2
from pygit2.enums import DeltaStatus, SortMode

from blockdraft.console import note
from blockdraft.errors import first_line
from blockdraft.sources.code.code_files import MAX_FILE_BYTES

MOST_COMMITS = 5000  # the newest
MOST_FILES = 4  # a commit that changes more is seldom one request
MAX_MESSAGE_LENGTH = 200  # characters
FEWEST_WORDS = 3
# Such as "fix(router): " before the message, and the number of a pull request after it.
DECORATION = re.compile(r"^(\w+(\([^)]*\))?!?: )|\s\(?#\d+\)?$")


class Change(NamedTuple):
    """The largest hunk of one file in one commit."""

    commit: str
    message: str
    path: Path
    before: str  # the whole file
    rows: range  # of the hunk in `before`, from 0
    diff: str


def changes_in(folder: Path, paths: Collection[Path]) -> Iterator[Change]:
    """Of these files, newest first. There are none outside a repository."""
    try:
        place = pygit2.discover_repository(folder)
        repository = pygit2.Repository(place) if place else None
        if repository is None or repository.is_bare or repository.head_is_unborn:
            return
        root = Path(repository.workdir).resolve()
        wanted = {
            resolved.relative_to(root).as_posix(): path
            for path in paths
            if (resolved := path.resolve()).is_relative_to(root)
        }
        commits = repository.walk(repository.head.target, SortMode.NONE)
        for commit in islice(commits, MOST_COMMITS):
            yield from commit_changes(repository, commit, wanted)
    except (pygit2.GitError, KeyError, OSError, ValueError) as error:  # as in a partial clone
        note(
            f"Warning: cannot read all of the git history of {folder} ({first_line(error)}), so "
            "it gives fewer edit requests. A full clone that you own gives them all."
        )


def commit_changes(
    repository: pygit2.Repository, commit: pygit2.Commit, wanted: dict[str, Path]
) -> Iterator[Change]:
    try:
        subject = commit.message.strip().partition("\n")[0]
    except (LookupError, UnicodeError):  # it names an encoding that is unknown, or wrong
        return
    if len(commit.parent_ids) != 1 or len(subject) > MAX_MESSAGE_LENGTH:
        return
    message = DECORATION.sub("", subject.strip()).rstrip(". ")
    if len(message.split()) < FEWEST_WORDS and message.isascii():  # not all scripts have spaces
        return
    diff = commit.parents[0].tree.diff_to_tree(commit.tree)
    if len(diff) > MOST_FILES:
        return
    for index, delta in enumerate(diff.deltas):
        path = wanted.get(delta.new_file.raw_path.decode(errors="surrogateescape"))
        if path is None or delta.status != DeltaStatus.MODIFIED:
            continue
        blobs = [repository[file.id].peel(pygit2.Blob) for file in (delta.old_file, delta.new_file)]
        patch = diff[index] if max(blob.size for blob in blobs) <= MAX_FILE_BYTES else None
        if patch is None or not patch.hunks:
            continue
        hunk = max(patch.hunks, key=lambda each: each.old_lines + each.new_lines)
        lines = [line for line in hunk.lines if line.origin in " +-"]
        text = "".join(line.origin + as_text(line.raw_content) for line in lines).rstrip("\n")
        first = max(0, hunk.old_start - 1)
        rows = range(first, first + hunk.old_lines)
        yield Change(str(commit.id)[:10], message, path, as_text(blobs[0].data), rows, text)


def as_text(content: bytes) -> str:
    return content.decode("utf-8-sig", "replace").replace("\r\n", "\n")
