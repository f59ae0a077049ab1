"""Prepared data: Arrow shards of token ids and loss masks, under a versioned manifest."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.errors import InputError, first_line
from blockdraft.files import atomic, check_version, read_json, write_json
from blockdraft.formats.dflash import Origin

VERSION = 1
MANIFEST = "manifest.json"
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
    cut: bool = False  # the answer hit a limit, and has no end token

    @property
    def prompt(self) -> list[int]:
        return self.ids[: self.start].tolist()

    @property
    def answer(self) -> list[int]:
        return self.ids[self.start :].tolist()


@dataclass
class Manifest:
    """What a data folder holds. A shard exists once it is listed here."""

    origin: Origin
    settings: dict[str, Any]  # may not change when the work continues
    shards: list[str] = field(default_factory=list)
    cursor: int = 0  # examples used or skipped
    counts: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    prompts: int | None = None  # the count to reach, once it is settled
    minutes: float | None = None  # the budget that settled it
    seconds: float = 0.0

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"format_version": VERSION, **asdict(self)})

    @classmethod
    def agreed(cls, folder: Path) -> "Manifest":
        """As the main rank sees it. A network file system may show the others an older one."""
        return ranks.on_main(lambda: cls.load(folder))

    @classmethod
    def agreed_if_any(cls, folder: Path) -> "Manifest | None":
        return ranks.on_main(lambda: cls.load(folder) if (folder / MANIFEST).exists() else None)

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            raise InputError(f"{folder} holds no prepared data. Run `blockdraft prepare` first.")
        stored = read_json(path)
        check_version(stored.pop("format_version", None), VERSION, path)
        try:
            return cls(**{**stored, "origin": Origin.from_json(stored["origin"])})
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged at {first_line(error)}. Restore it.") from error


def write_shard(path: Path, samples: Sequence[Sample]) -> None:
    columns = {
        "input_ids": [sample.ids.numpy() for sample in samples],
        "loss_mask": [np.arange(len(sample.ids)) >= sample.start for sample in samples],
        "held_out": [sample.held_out for sample in samples],
        "cut": [sample.cut for sample in samples],
    }
    with atomic(path) as scratch, pa.ipc.new_file(str(scratch), SCHEMA) as writer:
        writer.write_table(pa.table(columns, schema=SCHEMA))


def read_shard(path: Path) -> pa.Table:
    try:
        with pa.memory_map(str(path)) as file:  # the mapping outlives the descriptor
            return pa.ipc.open_file(file).read_all()
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"Cannot read {path}: {first_line(error)}. Restore it, or prepare into another --out."
        ) from error


class Samples(Sequence[Sample]):
    """The training side or the held-out side of some data folders, memory-mapped."""

    def __init__(self, folders: Sequence[Path], held_out: bool = False) -> None:
        paths = [folder / name for folder in folders for name in Manifest.agreed(folder).shards]
        self.tables = [read_shard(path) for path in paths]
        self.rows = [np.flatnonzero(t["held_out"].to_numpy() == held_out) for t in self.tables]
        self.offsets = list(accumulate(map(len, self.rows), initial=0))
        self.held_out = held_out

    def __len__(self) -> int:
        return self.offsets[-1]

    def longest(self, count: int) -> list[Sample]:
        lengths = [
            np.diff(table["input_ids"].chunk(0).offsets)[rows]
            for table, rows in zip(self.tables, self.rows, strict=True)
        ]
        return [self[int(index)] for index in np.concatenate(lengths).argsort()[::-1][:count]]

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        shard = bisect_right(self.offsets, index) - 1
        table, row = self.tables[shard], self.rows[shard][index - self.offsets[shard]]
        ids = torch.from_numpy(table["input_ids"][row].values.to_numpy().astype(np.int64))
        start = table["loss_mask"][row].values.false_count
        return Sample(ids, start, self.held_out, table["cut"][row].as_py())
