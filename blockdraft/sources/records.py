"""Files and hub datasets to raw records, each with its place."""

import csv
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from blockdraft.errors import InputError, first_line
from blockdraft.sources.example import Skips
from blockdraft.sources.tables import HeaderScore, table_records
from blockdraft.sources.text_files import (
    MAX_DEPTH,
    MAX_RECORD,
    json_values,
    open_bytes,
    open_text,
    parse_if_json,
    read_lines,
)

Record = tuple[str, Any]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow")
ROWS_AT_ONCE = 1024
TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def opening_lines(path: Path) -> list[str]:
    """The first two that are not blank. An array on one line may be of any length."""
    with open_text(path, "surrogateescape") as file:
        found = filter(str.strip, iter(partial(file.readline, MAX_RECORD), ""))
        first = next(found, "")
        return [first.strip(), next(found, "").rstrip() if first.endswith("\n") else ""]


def spans_lines(path: Path) -> bool:
    """Whether the file is an array or indented objects, and not JSON Lines."""
    first, second = opening_lines(path)
    is_open = first.endswith(("{", "[", ","))
    if first.startswith("{"):
        return first == "{" or first.endswith("[") or (is_open and not second.startswith("{"))
    goes_on = not second or second.lstrip().startswith((",", "]")) or second[0].isspace()
    return first.startswith("[") and (is_open or goes_on)


def json_records(path: Path, skips: Skips) -> Iterator[Record]:
    """JSON Lines, or one JSON document, whatever the file is called."""
    if spans_lines(path):
        for number, (line, record) in enumerate(json_values(path), 1):
            yield f"{path} line {line} (record {number})", record
        return
    for number, text in enumerate(read_lines(path), 1):
        # Files that were joined end to end carry a byte-order mark in the middle.
        if text := text.strip().removeprefix("\ufeff"):
            where = f"{path} line {number}"
            try:
                record = json.loads(text)
            except RecursionError:
                skips.add(where, TOO_DEEP)
            except ValueError:
                skips.add(where, "it is not valid JSON")
            else:
                yield where, record


def as_json(value: Any) -> Any:
    """A typed cell as JSON holds it. A table gives every object the keys of all, as nulls."""
    if isinstance(value, dict):
        return {str(key): as_json(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | None) else str(value)


def batches_in(path: Path, kind: str) -> Iterator[pa.RecordBatch]:
    if path.suffix.lower() == ".gz":  # both formats are read from their end
        with tempfile.NamedTemporaryFile() as unpacked, open_bytes(path) as packed:
            shutil.copyfileobj(packed, unpacked)
            unpacked.flush()
            yield from batches_in(Path(unpacked.name), kind)
    elif kind == ".parquet":
        yield from pq.ParquetFile(path).iter_batches(ROWS_AT_ONCE)
    else:
        content = pa.memory_map(str(path))
        is_file = content.read(6) == b"ARROW1"
        content.seek(0)
        if is_file:
            yield from pa.ipc.open_file(content).read_all().to_batches()
        else:
            yield from pa.ipc.open_stream(content)


def arrow_records(path: Path) -> Iterator[Record]:
    batches = batches_in(path, suffix(path))
    pieces = (b.slice(i, ROWS_AT_ONCE) for b in batches for i in range(0, len(b), ROWS_AT_ONCE))
    rows = chain.from_iterable(piece.to_pylist(maps_as_pydicts="lossy") for piece in pieces)
    try:
        for number, record in enumerate(rows, 1):
            yield f"{path} row {number}", as_json(record)
    except (ValueError, OverflowError) as error:  # a cell that its type cannot hold
        raise OSError(first_line(error)) from error


def is_json_text(path: Path) -> bool:
    first, _ = opening_lines(path)
    return first in ("{", "[") or first.startswith('{"') or parse_if_json(first) is not first


def file_records(path: Path, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    kind = suffix(path)
    try:
        if kind in TABLE_SUFFIXES:
            yield from table_records(path, score, skips)
        elif kind in (".parquet", ".arrow"):
            yield from arrow_records(path)
        elif kind == ".txt" and not is_json_text(path):
            for number, line in enumerate(read_lines(path), 1):
                if line.strip():
                    yield f"{path} line {number}", {"prompt": line.rstrip()}
        else:
            yield from json_records(path, skips)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, RecursionError, csv.Error, zlib.error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Export it again.") from error


def hub_records(source: str) -> Iterator[Record]:
    """NAME, NAME:SPLIT or NAME:CONFIG:SPLIT, through `datasets`."""
    import datasets

    name, *parts = source.split(":")
    config, split = [None, *(parts or ["train"])][-2:]
    try:
        rows = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # its errors share no base class
        raise InputError(
            f"{source} is no file or folder here, and datasets cannot load it: "
            f"{first_line(error)}. Check the path, or write NAME:CONFIG:SPLIT."
        ) from error
    for number, record in enumerate(rows, 1):
        yield f"{source} row {number}", as_json(record)
