"""Parquet and Arrow files to records."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from blockdraft.errors import first_line
from blockdraft.sources.files.compression import open_seekable
from blockdraft.sources.records import Record, as_json, suffix

ARROW_FILE_MAGIC = b"ARROW1"
ROWS_AT_ONCE = 1024


def record_batches(file: IO[bytes], kind: str) -> Iterator[pa.RecordBatch]:
    if kind == ".parquet":
        yield from pq.ParquetFile(file).iter_batches(ROWS_AT_ONCE)
        return
    content = pa.memory_map(os.fsencode(file.name))
    is_file_format = content.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    content.seek(0)
    if is_file_format:
        yield from pa.ipc.open_file(content).read_all().to_batches()
    else:
        yield from pa.ipc.open_stream(content)


def arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    with open_seekable(path) as file:
        for batch in record_batches(file, suffix(path)):
            # One batch may hold the whole file, which is too much to convert at once.
            for start in range(0, len(batch), ROWS_AT_ONCE):
                yield from batch.slice(start, ROWS_AT_ONCE).to_pylist(maps_as_pydicts="lossy")


def arrow_records(path: Path) -> Iterator[Record]:
    try:
        for number, row in enumerate(arrow_rows(path), 1):
            yield Record(f"{path} row {number}", as_json(row))
    # The first two come from a cell that its type cannot hold.
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise OSError(first_line(error)) from error
