"""All that decides a run's settings beside the flags, read once for `plan.resolve`."""

from dataclasses import dataclass
from pathlib import Path

from blockdraft.config import DraftSettings
from blockdraft.data.domains import Domain
from blockdraft.data.shards import Manifest
from blockdraft.draft.config import DraftConfig, spare_token
from blockdraft.errors import InputError
from blockdraft.formats.dflash import Origin
from blockdraft.formats.reading import locate_draft, read_config
from blockdraft.run.folder import RunFolder
from blockdraft.target.chat import Chat
from blockdraft.target.loading import load_shape, load_tokenizer
from blockdraft.target.served import served_shape
from blockdraft.target.shape import TargetShape
from blockdraft.train.checkpoint import Checkpoint


@dataclass(frozen=True)
class Stored:
    """What the run folder and the entries of --data already hold."""

    folder: RunFolder
    checkpoint: Checkpoint | None
    draft_flags: DraftSettings  # that an earlier `prepare` was given
    prepared: dict[str, Domain]  # by name: each domain that needs no preparing, in order
    manifests: list[Manifest | None]  # of the first source that is prepared here, the second, ...
    is_fair: bool = True  # false if the folder's own data was prepared as one pool

    @classmethod
    def for_preparing(cls, folder: RunFolder, entries: list[str]) -> "Stored":
        """Each entry is a source, or prepared data."""
        prepared = {entry: domain for entry in entries if (domain := Domain.find(entry))}
        manifests = [folder.for_source(n + 1).manifest() for n in range(len(entries))]
        return cls(
            folder,
            folder.last_checkpoint(),
            folder.draft_flags(),
            prepared,
            manifests,
            is_fair(folder),
        )

    @classmethod
    def for_training(
        cls, folder: RunFolder, entries: list[str] | None
    ) -> tuple["Stored", list[str]]:
        """Also the entries to train on, all of them prepared."""
        last = folder.last_checkpoint()
        # One config file serves all commands, so --data may repeat the sources of `prepare`.
        if not entries or entries == folder.data_entries():
            entries = folder.training_data(last)
        prepared = {entry: Domain.open(entry) for entry in entries}
        return cls(folder, last, folder.draft_flags(), prepared, [], is_fair(folder)), entries


def is_fair(folder: RunFolder) -> bool:
    manifest = folder.manifest()
    return manifest is None or manifest.has_fair_shares


@dataclass(frozen=True)
class InitialDraft:
    """The draft that --init names, without its weights."""

    name: str  # an absolute path, or a hub name
    config: DraftConfig
    origin: Origin | None

    @classmethod
    def read(cls, name: str, folder: RunFolder, allow_pickle: bool = False) -> "InitialDraft":
        located = locate_draft(name, "--init")
        if Path(located) == folder.draft.resolve():
            raise InputError(f"This run would overwrite its --init, {name}. Choose another --out.")
        return cls(located, *read_config(name, "--init", allow_pickle))


@dataclass(frozen=True)
class TargetFacts:
    """What a target's small files say."""

    name: str
    shape: TargetShape
    spare_token: int
    chat: Chat  # with its own template

    @classmethod
    def read(cls, name: str, is_served: bool = False) -> "TargetFacts":
        shape = served_shape(name) if is_served else load_shape(name)
        tokenizer = load_tokenizer(name)
        return cls(name, shape, spare_token(tokenizer, shape.vocab_size), Chat(tokenizer))
