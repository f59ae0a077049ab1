"""Files and hub datasets to raw records, each with its place."""

import csv
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from blockdraft.data.example import Skips
from blockdraft.data.text_files import (
    MAX_DEPTH,
    MAX_RECORD,
    json_values,
    lines,
    open_bytes,
    open_text,
)
from blockdraft.errors import InputError, first_line

Record = tuple[str, Any]
IsHeader = Callable[[list[str]], bool]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow")
ROWS_AT_ONCE = 1024
HEADER_ROWS = 20  # a title may stand above a table's header
OPENING = 2**22  # characters that decide between JSON Lines and one document
TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def spans_lines(path: Path) -> bool:
    """Whether the file is an array or indented objects, and not JSON Lines."""
    with open_text(path, "surrogateescape") as file:
        first, _, rest = file.read(OPENING).lstrip().partition("\n")
    if first.startswith("{"):
        is_open = first.rstrip().endswith(("{", "[", ","))
        return is_open and (first.strip() == "{" or not rest.startswith("{"))
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(first), list) and not rest.strip()
    return first.startswith("[")


def json_records(path: Path, skips: Skips) -> Iterator[Record]:
    """JSON Lines, or one JSON document, whatever the file is called."""
    if spans_lines(path):
        for number, (line, record) in enumerate(json_values(path), 1):
            yield f"{path} line {line} (record {number})", record
        return
    for number, text in enumerate(lines(path), 1):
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


def table_records(path: Path, is_header: IsHeader, skips: Skips) -> Iterator[Record]:
    """The header is the first row that names a prompt column, under any usual delimiter."""
    csv.field_size_limit(MAX_RECORD)
    top = list(islice(lines(path), HEADER_ROWS))
    headers = (
        (row, delimiter)
        for row, line in enumerate(top)
        for delimiter in ",;\t|"
        if is_header(next(csv.reader([line], delimiter=delimiter), []))
    )
    start, delimiter = next(headers, (0, max(",;\t|", key="".join(top[:1]).count)))
    # Code starts with spaces, so they are padding only if the header is padded too.
    padded = f"{delimiter} " in "".join(top[start : start + 1])
    rest = islice(lines(path), start, None)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=padded, strict=True)
    header = next(reader, [])
    while True:
        where = f"{path} line {start + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            skips.add(where, f"its quotes are broken ({error})")
            continue
        if row is None:
            return
        if any(cell.strip() for cell in row[len(header) :]):
            skips.add(
                where, f"it has more cells than the header; quote text that holds {delimiter!r}"
            )
        elif any(cell.strip() for cell in row) and row not in (header, ["```"]):
            yield where, dict(zip(header, chain(row, [""] * len(header)), strict=False))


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
    with open_text(path, "surrogateescape") as file:
        return re.match(r'\s*(\[\s*)?\{\s*"', file.read(OPENING)) is not None


def file_records(path: Path, is_header: IsHeader, skips: Skips) -> Iterator[Record]:
    kind = suffix(path)
    try:
        if kind in TABLE_SUFFIXES:
            yield from table_records(path, is_header, skips)
        elif kind in (".parquet", ".arrow"):
            yield from arrow_records(path)
        elif kind == ".txt" and not is_json_text(path):
            for number, line in enumerate(lines(path), 1):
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
