"""Prepared data: Arrow shards of token ids and loss masks, under a versioned manifest."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from torch import Tensor

from blockdraft.budget import Goal
from blockdraft.errors import InputError, first_line
from blockdraft.files import atomic, check_version, file_checksum, read_json, write_json
from blockdraft.formats.dflash import Origin, read_key

VERSION = 1
MANIFEST = "manifest.json"
FAIR = "fair"
SERVED = "served"  # in the settings, where others say how their answers were made
COUNTS = ("prompts", "held_out", "cut_short", "training_tokens")
LARGEST_VOCABULARY = 2**22
SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.bool_()),
        "held_out": pa.bool_(),
        "cut": pa.bool_(),
    },
    metadata={"format_version": str(VERSION)},
)


@dataclass(frozen=True)
class Sample:
    """One answer after exactly the ids that a server would see before it."""

    ids: Tensor
    start: int  # of the answer; the loss mask is true from here on
    held_out: bool = False
    cut: bool = False  # the answer hit a limit or looped, and has no end token
    source: str | None = None  # its entry of --data, where several share one domain

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.start].tolist()

    @property
    def answer(self) -> list[int]:
        return self.ids[self.start :].tolist()

    @property
    def fingerprint(self) -> int:
        """A hash of the prompt's ids. Drafts store it, so it may never change."""
        return xxhash.xxh3_64_intdigest(self.ids[: self.start].numpy().astype("<i4").tobytes())


def read_amount(stored: dict[str, Any], key: str, *types: type) -> Any:
    """As `read_key`, for a number that is finite and not negative."""
    value = read_key(stored, key, *types)
    if value is not None and not 0 <= value < np.inf:
        raise TypeError(repr(key))
    return value


def read_counts(stored: dict[str, Any], key: str, required: Sequence[str] = ()) -> dict[str, int]:
    """Empty until a chunk gives the first count."""
    counts = read_key(stored, key, dict)
    return {name: read_amount(counts, name, int) for name in [*counts, *required] if counts}


def read_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Those that are computed with are checked. The others are only compared."""
    settings = read_key(stored, "settings", dict)
    for key in ("max_length", "max_new_tokens"):
        if read_amount(settings, key, int) == 0:
            raise TypeError(repr(key))
    for key in ("answers", "data"):
        read_key(settings, key, str)
    return settings


def read_shard_names(stored: dict[str, Any]) -> list[str]:
    names = read_key(stored, "shards", list)
    is_lost = bool(stored.get("counts")) and not names
    if is_lost or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise TypeError("'shards'")
    return names


@dataclass(frozen=True)
class Round:
    """One reading of the sources. Each after the first takes only the records that are new."""

    number: int  # among the run's rounds, of which a domain without new records misses some
    digest: str  # of its prompts in their order
    size: int  # its count of prompts
    # What the manifest had when the round began:
    shards: int = 0
    cursor: int = 0
    prompts: int = 0
    settled: int | None = None  # once another follows: its first prompts, which none answers again

    @property
    def file(self) -> str:
        """The one that lists its prompts."""
        return f"round-{self.number:05d}.safetensors"

    def to_json(self) -> dict[str, Any]:
        return {
            "number": self.number,
            "digest": self.digest,
            "size": self.size,
            "shards": self.shards,
            "cursor": self.cursor,
            "prompts": self.prompts,
            "settled": self.settled,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Round":
        return cls(
            number=read_amount(stored, "number", int),
            digest=read_key(stored, "digest", str),
            size=read_amount(stored, "size", int),
            shards=read_amount(stored, "shards", int),
            cursor=read_amount(stored, "cursor", int),
            prompts=read_amount(stored, "prompts", int),
            settled=read_amount(stored, "settled", int, NoneType),
        )


@dataclass
class Manifest:
    """What a data folder holds. A shard exists once it is listed here."""

    origin: Origin
    settings: dict[str, Any]  # may not change when the work continues
    shards: list[str] = field(default_factory=list)
    checksums: dict[str, str] = field(default_factory=dict)  # by file, and optional
    cursor: int = 0  # examples used or skipped
    counts: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    goal: Goal = field(default_factory=Goal)  # in prompts; of the last round, like the next
    seconds: float = 0.0
    rounds: list[Round] = field(default_factory=list)  # none where no list of prompts was stored

    @property
    def round(self) -> Round:
        """The last one."""
        return self.rounds[-1] if self.rounds else Round(1, self.settings.get("data", ""), 0)

    @property
    def round_prompts(self) -> int:
        """How many the last round has answered."""
        return self.counts.get("prompts", 0) - self.round.prompts

    @property
    def round_cursor(self) -> int:
        """How far the last round has come in its order."""
        return self.cursor - self.round.cursor

    @property
    def was_stopped(self) -> bool:
        """Whether the last round has reached neither its count nor the end of its prompts."""
        return self.round_cursor < self.round.size and not self.goal.is_reached(self.round_prompts)

    @property
    def has_fair_shares(self) -> bool:
        """Whether its sources took turns. Data without this setting is drawn as one pool."""
        return self.settings.get("shares") == FAIR

    @property
    def is_served(self) -> bool:
        """Whether a server that learns has written it."""
        return self.settings["answers"] == SERVED

    def save(self, folder: Path) -> None:
        stored = {
            "format_version": VERSION,
            "origin": self.origin.to_json(),
            "settings": self.settings,
            "shards": self.shards,
            "cursor": self.cursor,
            "counts": self.counts,
            "skipped": self.skipped,
            "prompts": self.goal.count,
            "minutes": self.goal.minutes,
            "seconds": self.seconds,
        }
        if self.checksums:
            stored["checksums"] = self.checksums
        if self.rounds:
            stored["rounds"] = [each.to_json() for each in self.rounds]
        write_json(folder / MANIFEST, stored)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        stored = read_json(path)
        check_version(stored.get("format_version"), VERSION, path)
        try:
            goal = Goal(
                read_amount(stored, "prompts", int, NoneType),
                read_amount(stored, "minutes", int, float, NoneType),
            )
            rounds = read_key(stored, "rounds", list, NoneType) or []
            return cls(
                origin=Origin.from_json(read_key(stored, "origin", dict)),
                settings=read_settings(stored),
                shards=read_shard_names(stored),
                checksums=read_key(stored, "checksums", dict, NoneType) or {},
                cursor=read_amount(stored, "cursor", int),
                counts=read_counts(stored, "counts", COUNTS),
                skipped=read_counts(stored, "skipped"),
                goal=goal,
                seconds=read_amount(stored, "seconds", int, float),
                rounds=[Round.from_json(each) for each in rounds],
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged at {first_line(error)}. Restore it.") from error

    def check_shards(self, folder: Path) -> None:
        """Refuse a shard that is missing or has changed."""
        for name in self.shards:
            path = folder / name
            table = read_shard(path)
            if name in self.checksums:
                is_sound = file_checksum(path) == self.checksums[name]
            else:
                is_sound = is_plausible(table)
            if not is_sound:
                raise InputError(f"{path} is damaged. Restore it, or prepare into another --out.")


def is_plausible(table: pa.Table) -> bool:
    """What can be told of a shard without a checksum."""
    try:
        table.validate(full=True)
    except pa.ArrowException:
        return False
    if pa.schema(each for each in table.schema if each.name != "source") != SCHEMA:
        return False
    ids = pc.min_max(pc.list_flatten(table["input_ids"])).as_py()
    lengths = pc.list_value_length(table["input_ids"])
    has_masks = lengths.equals(pc.list_value_length(table["loss_mask"]))
    return has_masks and 0 <= ids["min"] <= ids["max"] < LARGEST_VOCABULARY


def write_shard(path: Path, samples: Sequence[Sample]) -> None:
    columns = {
        "input_ids": [sample.ids.numpy() for sample in samples],
        "loss_mask": [np.arange(len(sample.ids)) >= sample.start for sample in samples],
        "held_out": [sample.held_out for sample in samples],
        "cut": [sample.cut for sample in samples],
    }
    table = pa.table(columns, schema=SCHEMA)
    if any(sample.source for sample in samples):
        table = table.append_column("source", [[sample.source for sample in samples]])
    with atomic(path) as scratch, pa.ipc.new_file(str(scratch), table.schema) as writer:
        writer.write_table(table)


def read_shard(path: Path) -> pa.Table:
    try:
        with pa.memory_map(str(path)) as file:  # the mapping outlives the descriptor
            return pa.ipc.open_file(file).read_all()
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {path}: {first_line(error)}. Restore it, or prepare into another --out."
        ) from error


def sources_in(table: pa.Table) -> np.ndarray:
    """Each row's."""
    if "source" not in table.column_names:
        return np.full(len(table), None)
    return table["source"].to_numpy()


class Samples(Sequence[Sample]):
    """The training side or the held-out side of some shards, memory-mapped."""

    def __init__(self, paths: Sequence[Path], held_out: bool = False) -> None:
        self.tables = [read_shard(path) for path in paths]
        self.rows = [np.flatnonzero(t["held_out"].to_numpy() == held_out) for t in self.tables]
        self.offsets = list(accumulate(map(len, self.rows), initial=0))
        self.held_out = held_out

    def __len__(self) -> int:
        return self.offsets[-1]

    def by_source(self) -> dict[str | None, "Samples"]:
        """In the order in which the sources first occur."""
        columns = [sources_in(t)[rows] for t, rows in zip(self.tables, self.rows, strict=True)]
        parts = {}
        for source in dict.fromkeys(source for column in columns for source in column):
            part = parts[source] = Samples([], self.held_out)
            part.tables = self.tables
            part.rows = [
                rows[each == source] for rows, each in zip(self.rows, columns, strict=True)
            ]
            part.offsets = list(accumulate(map(len, part.rows), initial=0))
        return parts

    @cached_property
    def lengths(self) -> np.ndarray:
        """In tokens, without reading any."""
        by_shard = [
            np.diff(table["input_ids"].chunk(0).offsets)[rows]
            for table, rows in zip(self.tables, self.rows, strict=True)
        ]
        return np.concatenate(by_shard)

    def longest(self, count: int, at_most: float = np.inf) -> list[Sample]:
        """Among those of `at_most` tokens."""
        order = self.lengths.argsort()[::-1]
        fitting = order[self.lengths[order] <= at_most]
        return [self[int(index)] for index in fitting[:count]]

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        shard = bisect_right(self.offsets, index) - 1
        table = self.tables[shard]
        row = self.rows[shard][index - self.offsets[shard]]
        ids = torch.from_numpy(table["input_ids"][row].values.to_numpy().astype(np.int64))
        start = table["loss_mask"][row].values.false_count
        source = table["source"][row].as_py() if "source" in table.column_names else None
        return Sample(ids, start, self.held_out, table["cut"][row].as_py(), source)


def longest_length(samples: Sequence[Sample]) -> int:
    if isinstance(samples, Samples):
        return int(samples.lengths.max())
    return max(len(sample.ids) for sample in samples)
