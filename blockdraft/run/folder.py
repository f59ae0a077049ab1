"""The run folder: where everything lies, what is stored there, and what is ours to replace.

    run.json        each stage's settings, and a record of the drafts and checkpoints written
    data/           the target's answers; a further source has its own, in source-N/
    features/       the feature cache
    checkpoints/    where training continues from
    metrics.jsonl
    draft/          the best draft so far
    report.json     eval results on the held-out prompts, with report.html beside it

Nothing here is collective. Under several processes the main rank calls it, through `ranks.on_main`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from blockdraft.config import Architecture, DraftSettings
from blockdraft.data.domains import Domain
from blockdraft.data.shards import MANIFEST, Manifest, Sample
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.eval.results import is_eval_results
from blockdraft.files import (
    check_version,
    has_keys,
    is_replaceable,
    read_json,
    remove_scratch,
    tensor_checksum,
    write_json,
)
from blockdraft.formats.card import FACTS, Card, is_card
from blockdraft.formats.card_page import write_card
from blockdraft.formats.dflash import (
    SHORTLIST,
    Origin,
    is_shortlist,
    read_key,
    save_draft,
    stored_tensors,
)
from blockdraft.target.weights import WEIGHTS
from blockdraft.train import checkpoint
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.state import TrainState
from blockdraft.train.tracking import is_metrics

VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def features(self) -> Path:
        return self.path / "features"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def draft(self) -> Path:
        return self.path / "draft"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def name(self) -> str:
        return self.path.resolve().name

    def for_source(self, number: int) -> "RunFolder":
        """Where a source is prepared on its own, counting from 1."""
        return self if number == 1 else RunFolder(self.path / f"source-{number}")

    @classmethod
    def of_domain(cls, domain: Domain) -> "RunFolder":
        return cls(domain.folder.parent)

    @classmethod
    def of_draft(cls, draft: str) -> "RunFolder | None":
        """The run that keeps its draft there, if any does."""
        path = Path(draft).expanduser().resolve()
        run = cls(path.parent)
        return run if run.draft == path and (run.path / "run.json").is_file() else None

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the folder against other jobs, and remove what a killed one left half written."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another job holds {self.path}. Wait, or choose another --out."
            ) from error
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Change --out."
            ) from error
        try:
            for run in (self, *map(RunFolder, self.path.glob("source-*"))):
                for folder in (run.path, run.data, run.features, run.checkpoints, run.draft):
                    remove_scratch(folder)
            yield
        finally:
            lock.release()

    # run.json

    def recorded(self, section: str) -> dict[str, Any]:
        return self._read_record().get(section, {})

    def record(self, section: str, values: dict[str, Any]) -> None:
        write_json(self.path / "run.json", self._read_record() | {section: values})

    def _read_record(self) -> dict[str, Any]:
        path = self.path / "run.json"
        stored = read_json(path) if path.exists() else {"format_version": VERSION}
        check_version(stored.get("format_version"), VERSION, path)
        try:
            check_record(stored)
        except TypeError as error:
            raise InputError(f"{path} is damaged at {error}. Restore it.") from error
        return stored

    def record_prepared(
        self, settings: dict[str, Any], sources: list[str], draft: DraftSettings
    ) -> None:
        """The draft's flags that `prepare` was given hold for a later `train` too."""
        flags = {
            "architecture": draft.architecture,
            "block_size": draft.block_size,
            "draft_layers": draft.draft_layers,
            "target_layer_ids": draft.target_layer_ids,
            "mask_token_id": draft.mask_token_id,
            "draft_heads": draft.draft_heads,
            "draft_kv_heads": draft.draft_kv_heads,
            "draft_mlp_size": draft.draft_mlp_size,
            "draft_window": draft.draft_window,
            "sample_from_anchor": draft.sample_from_anchor,
        }
        given = {key: value for key, value in flags.items() if value is not None}
        self.record("prepare", settings | {"data": sources, "draft": given})

    def record_sources(self, sources: list[str]) -> None:
        self.record("prepare", self.recorded("prepare") | {"data": sources})

    def draft_flags(self) -> DraftSettings:
        flags = self.recorded("prepare").get("draft", {})
        return DraftSettings(
            architecture=flags.get("architecture"),
            block_size=flags.get("block_size"),
            draft_layers=flags.get("draft_layers"),
            target_layer_ids=flags.get("target_layer_ids"),
            mask_token_id=flags.get("mask_token_id"),
            draft_heads=flags.get("draft_heads"),
            draft_kv_heads=flags.get("draft_kv_heads"),
            draft_mlp_size=flags.get("draft_mlp_size"),
            draft_window=flags.get("draft_window"),
            sample_from_anchor=flags.get("sample_from_anchor"),
        )

    def prepared_sources(self) -> list[str] | None:
        """What this folder's own `data/` was prepared from."""
        return self.recorded("prepare").get("data")

    # The data that the run trains on

    def manifest(self) -> Manifest | None:
        return Manifest.load(self.data) if (self.data / MANIFEST).exists() else None

    def record_domains(self, entries: list[str], folders: list[Path]) -> None:
        """For a `train` that follows a `prepare` with several entries in --data."""
        self.record("domains", {"data": entries, "folders": list(map(self.relative_name, folders))})

    def data_entries(self) -> list[str] | None:
        """The --data that the run was prepared with."""
        return self.recorded("domains").get("data") or self.prepared_sources()

    def training_data(self, last: Checkpoint | None) -> list[str]:
        """Each domain's place: as the checkpoint has it, as `prepare` left it, or this folder."""
        names = last.state.data_folders if last else self.recorded("domains").get("folders")
        return [str(self.path / name) for name in names or ["."]]

    def trained_on(self) -> list[str]:
        """The `training_data` of the run as it stands."""
        return self.training_data(checkpoint.newest(self.checkpoints, verify=False))

    def stored_names(self, domains: list[Domain]) -> list[str]:
        """The inverse of `training_data`, for a checkpoint."""
        names = [self.relative_name(domain.folder) for domain in domains]
        return [] if names == [self.data.name] else names

    def relative_name(self, folder: Path) -> str:
        """A folder within the run is named relative to it, and so moves with it."""
        own = self.path.resolve()
        folder = folder.resolve()
        return str(folder.relative_to(own) if folder.is_relative_to(own) else folder)

    def held_out_samples(self) -> list[Sample]:
        """Of the data that the run trained on, which may be other runs'. Domains take turns."""
        domains = [Domain.open(name) for name in self.trained_on()]
        for domain in domains:
            domain.manifest.check_shards(domain.folder)
        turns = zip_longest(*(domain.newest_first(held_out=True) for domain in domains))
        return [sample for turn in turns for sample in turn if sample]

    # What training writes

    def last_checkpoint(self) -> Checkpoint | None:
        return checkpoint.newest(self.checkpoints)

    def save_checkpoint(self, state: TrainState, tensors: dict[str, Tensor], keep: int) -> None:
        checkpoint.save(self.checkpoints, state, tensors, keep)
        self._record_checkpoint()

    def save_sharded_checkpoint(
        self, scratch: Path, state: TrainState, checksums: list[str], keep: int
    ) -> None:
        checkpoint.save_sharded(scratch, state, checksums, keep)
        self._record_checkpoint()

    def _record_checkpoint(self) -> None:
        self.record("written", self.recorded("written") | {"checkpoint": True})

    def save_draft(self, draft: Draft, origin: Origin, card: Card) -> None:
        # Recorded first and with the one before, so that either is known as ours after a kill.
        checksums = [self.draft_checksum(), tensor_checksum(stored_tensors(draft))]
        written: dict[str, Any] = {"drafts": [each for each in checksums if each]}
        if checkpoint.saved(self.checkpoints):
            written["checkpoint"] = True
        self.record("written", written)
        save_draft(draft, origin, self.draft)
        write_card(self.draft, card, draft.config)

    def draft_checksum(self) -> str | None:
        """None if the weights are missing or cut."""
        try:
            return tensor_checksum(load_file(self.draft / WEIGHTS))
        except (OSError, SafetensorError):
            return None

    def has_draft(self) -> bool:
        return (self.draft / "config.json").is_file() and self.draft_checksum() is not None

    def refuse_if_still_learning(self) -> None:
        """A server's folder has a draft and a report only once some weights have gone live."""
        manifest = self.manifest()
        if manifest is not None and manifest.is_served and not self.has_draft():
            raise InputError(
                f"{self.path} has no draft yet, as none has gone live. Serve more requests first."
            )

    # What is ours to replace: only what a run wrote here, and can make again.

    def claim_training_outputs(self, last: Checkpoint | None) -> None:
        for folder in (self.draft, self.checkpoints):
            if folder.exists() and not folder.is_dir():
                raise not_ours(folder)
        has_trained = last is not None or bool(self.recorded("train"))
        claim(self.metrics, lambda path: has_trained and is_metrics(path))
        claim(self.draft / "config.json", lambda path: has_keys(path, "blockdraft"))
        claim(self.draft / FACTS, is_card)
        claim(self.draft / SHORTLIST, is_shortlist)
        if (self.draft / WEIGHTS).exists():
            self._claim_weights(last)

    def _claim_weights(self, last: Checkpoint | None) -> None:
        written = self.recorded("written")
        checksum = self.draft_checksum()
        if last is None:
            if not self._is_draft_of_a_start(checksum):
                raise InputError(
                    f"{self.draft} holds a draft, and there is no checkpoint to continue from. "
                    "Move it away to train anew, or name it as --init with another --out."
                )
        elif checksum is None or "drafts" not in written:
            # The weights are cut, or run.json has no checksums. Our files beside them must do.
            if not ((self.draft / "config.json").exists() or (self.draft / FACTS).exists()):
                raise not_ours(self.draft / WEIGHTS)
        elif checksum not in written["drafts"]:
            raise InputError(
                f"{self.draft / WEIGHTS} was changed or replaced since this run wrote it. "
                "Move it away, and the run makes its own again from its checkpoint."
            )

    def _is_draft_of_a_start(self, checksum: str | None) -> bool:
        """Whether a run wrote it before its first checkpoint, so that it is cheap to make again."""
        written = self.recorded("written")
        if written:
            return checksum in written.get("drafts", []) and "checkpoint" not in written
        # Without that record, only the untrained copy of an --init draft can be recognized.
        card = self.draft / FACTS
        return (
            "init" in self.recorded("train") and is_card(card) and read_json(card).get("steps") == 0
        )

    def claim_report(self) -> None:
        claim(self.report, is_eval_results)


def check_record(stored: dict[str, Any]) -> None:
    """The parts of run.json that are read back. The TypeError names the key."""

    def section(holder: dict[str, Any], key: str) -> dict[str, Any]:
        return read_key(holder, key, dict) if key in holder else {}

    def check_list(holder: dict[str, Any], key: str, kind: type) -> None:
        if key in holder and not all(type(each) is kind for each in read_key(holder, key, list)):
            raise TypeError(repr(key))

    prepare = section(stored, "prepare")
    check_list(prepare, "data", str)
    check_list(section(stored, "domains"), "data", str)
    check_list(section(stored, "domains"), "folders", str)
    check_list(section(stored, "written"), "drafts", str)
    read_key(section(stored, "train"), "init", str, NoneType)
    read_key(section(stored, "learn"), "gb", int, float, NoneType)
    flags = section(prepare, "draft")
    check_list(flags, "target_layer_ids", int)
    if flags.get("architecture") not in (None, *get_args(Architecture)):
        raise TypeError("'architecture'")
    for key in flags.keys() - {"architecture", "target_layer_ids"}:
        read_key(flags, key, int)


def claim(path: Path, is_ours: Callable[[Path], bool]) -> None:
    if not is_replaceable(path, is_ours):
        raise not_ours(path)


def not_ours(path: Path) -> InputError:
    return InputError(
        f"{path} is not as a run here wrote it, and would be lost. "
        "Move it away, or choose another --out."
    )
