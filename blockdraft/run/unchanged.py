"""Whether finished data has nothing to gain from reading its sources again.

Each reading leaves a stamp: a digest of the files' bytes, of the settings that read them, and of
the order of prompts that they gave. A repeat takes checksums, which is far quicker than reading,
and compares. In any doubt the sources are read: source code always is, since its requests depend
on git's history too, and so is a hub dataset.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from blockdraft import sources
from blockdraft.config import ColumnSettings, PrepareSettings
from blockdraft.data.labels import missing_labels
from blockdraft.files import atomic, digest, file_checksum
from blockdraft.run.job import Job
from blockdraft.run.plan import PreparePlan
from blockdraft.sources.code.code_files import is_code, may_be_code

STAMP = ".last-reading"


def data_files(source: str) -> list[Path] | None:
    """Every file that a reader could open. None if the source may be anything but data."""
    path = Path(source).expanduser()
    if not path.is_dir():
        return [path] if path.is_file() and not is_code(path) else None
    files = []
    for parent, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if any(Path(parent, name).is_symlink() for name in folders):
            return None
        for file in (Path(parent, name) for name in names if not name.startswith(".")):
            if not file.is_file() or is_code(file) or may_be_code(file):
                return None
            files.append(file)
    return sorted(files)


def checksums(source: str) -> dict[str, str] | None:
    try:
        files = data_files(source)
        return None if files is None else {str(file): file_checksum(file) for file in files}
    except OSError:  # the readers will name the file, or pass over it
        return None


def inputs_digest(job: Job, plans: list[PreparePlan]) -> str | None:
    """Take it before the reading, so that a log that grows meanwhile is read again."""
    files = [[checksums(source) for source in plan.sources] for plan in plans]
    if any(None in own for own in files):
        return None
    columns = vars(job.options[ColumnSettings])
    settings = [plan.settings for plan in plans]
    # Another release may read the same bytes otherwise.
    readers = [file_checksum(path) for path in sorted(Path(sources.__file__).parent.rglob("*.py"))]
    return digest(files, columns, job.flags.group_by, settings, readers)


def is_finished(job: Job, plan: PreparePlan) -> bool:
    """Whether the stored round needs no further example, under this command's budget."""
    stored = plan.stored
    if stored is None or not stored.rounds:
        return False
    if job.flags.group_by and missing_labels(plan.folder.data, job.flags.group_by):
        return False
    # In a later round, one domain may get all of --max-prompts.
    goal = stored.goal.updated(job.options[PrepareSettings].max_prompts, job.flags.minutes)
    return stored.round_cursor >= stored.round.size or goal.is_reached(stored.round_prompts)


@dataclass(frozen=True)
class Stamp:
    path: Path
    inputs: str | None  # None where the sources must always be read

    @classmethod
    def of(cls, job: Job, plans: list[PreparePlan]) -> "Stamp":
        return cls(job.folder.path / STAMP, inputs_digest(job, plans))

    def matches(self, orders: list[str]) -> bool:
        """Whether the same inputs gave orders of prompts with these digests, one for a domain."""
        if self.inputs is None or not self.path.is_file():
            return False
        return self.path.read_bytes() == digest(self.inputs, orders).encode()

    def write(self, orders: list[str]) -> None:
        if self.inputs is not None:
            with atomic(self.path) as scratch:
                scratch.write_text(digest(self.inputs, orders), encoding="ascii")
