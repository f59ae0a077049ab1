"""The value of --group-by for each held-out answer, by which a run's report is split.

They are stored beside the shards, so they outlast a log that is rotated away.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from blockdraft.data.encoding import encode_prompt
from blockdraft.data.rounds import read_entries
from blockdraft.data.shards import Manifest, Sample, Samples
from blockdraft.errors import InputError
from blockdraft.files import check_version, read_json, write_json
from blockdraft.sources.example import NO_LABEL
from blockdraft.sources.split import Split
from blockdraft.target.chat import Chat, Refused

VERSION = 1
LABELS = "labels.json"


@dataclass(frozen=True)
class Labels:
    field: str
    by_fingerprint: dict[str, str]

    @classmethod
    def read(cls, folder: Path, field: str) -> "Labels":
        """Empty if the folder has none of this field."""
        path = folder / LABELS
        if not path.exists():
            return cls(field, {})
        stored = read_json(path)
        check_version(stored.get("format_version"), VERSION, path)
        if not isinstance(stored.get("labels"), dict):
            raise InputError(f"{path} is damaged. Delete it, and it is made again.")
        return cls(field, stored["labels"] if stored.get("field") == field else {})

    def of(self, sample: Sample) -> str:
        return self.by_fingerprint.get(str(sample.fingerprint), NO_LABEL)


def missing_labels(folder: Path, field: str) -> set[str]:
    """The fingerprints of the held-out answers that have no label."""
    held_out = Samples([folder / name for name in Manifest.load(folder).shards], held_out=True)
    labels = Labels.read(folder, field).by_fingerprint
    return {str(sample.fingerprint) for sample in held_out} - labels.keys()


def update_labels(folder: Path, field: str, split: Split, chat: Chat) -> None:
    """Label the held-out answers whose records the sources still have."""
    missing = missing_labels(folder, field)
    if not missing:
        return
    manifest = Manifest.load(folder)
    labels = Labels.read(folder, field).by_fingerprint
    entries = [e for each in manifest.rounds for e in read_entries(folder, manifest, each)]
    wanted = {entry.prompt_id for entry in entries or split.entries() if entry.held_out}
    for candidate in split.candidates():
        if candidate.prompt_id in wanted:
            example = split.example(candidate.conversation, candidate.turn)
            with suppress(Refused):
                sample = encode_prompt(example, chat, manifest.settings["max_length"])
                if str(sample.fingerprint) in missing:
                    labels[str(sample.fingerprint)] = example.conversation.domain
    write_json(folder / LABELS, {"format_version": VERSION, "field": field, "labels": labels})
