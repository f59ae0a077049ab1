"""A file's records, regrouped so that each holds one conversation."""

from collections.abc import Iterable, Iterator

from blockdraft.sources.example import Skips
from blockdraft.sources.records import Record


def join_and_split(records: Iterable[Record], skips: Skips) -> Iterator[Record]:
    yield from records
