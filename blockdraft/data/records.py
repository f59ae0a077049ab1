"""Files and hub datasets to raw records, each with its place."""

import codecs
import csv
import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from blockdraft.data.example import Skips
from blockdraft.errors import InputError, first_line

Record = tuple[str, Any]
IsHeader = Callable[[list[str]], bool]

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow")
MAX_LINE = 2**26
ROWS_AT_ONCE = 1024
HEADER_ROWS = 20  # a title may stand above a table's header


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> IO[str]:
    """UTF-8, or the encoding that a byte-order mark names, gzipped or not."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return opener(path, "rt", encoding="utf-16" if utf16 else "utf-8-sig")


def lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        number = 0
        while line := file.readline(MAX_LINE):
            number += 1
            if len(line) == MAX_LINE and not line.endswith("\n"):
                raise InputError(
                    f"{path} line {number} is over {MAX_LINE:,} characters. "
                    "Put one record on each line."
                )
            yield line


def json_records(path: Path, skips: Skips) -> Iterator[Record]:
    """JSON Lines, or one JSON document, whatever the file is called."""
    opening = next((line.strip() for line in lines(path) if line.strip()), "")
    if opening.startswith("[") or opening == "{":
        try:
            document = json.loads("".join(lines(path)))
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" or opening in ("[", "{"):
                raise InputError(
                    f"{path} line {error.lineno} is not valid JSON ({error.msg}). "
                    "Save one array of records, or one record on each line."
                ) from error
        else:
            for number, record in enumerate(document if opening != "{" else [document], 1):
                yield f"{path} record {number}", record
            return
    for number, line in enumerate(lines(path), 1):
        # Files that were joined end to end carry a byte-order mark in the middle.
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield f"{path} line {number}", json.loads(line)
            except (ValueError, RecursionError):
                skips.add(f"{path} line {number}", "it is not valid JSON")


def table_records(path: Path, is_header: IsHeader, skips: Skips) -> Iterator[Record]:
    """The header is the first row that names a prompt column, under any usual delimiter."""
    csv.field_size_limit(MAX_LINE)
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


def arrow_records(path: Path) -> Iterator[Record]:
    if suffix(path) == ".parquet":
        batches = pq.ParquetFile(path).iter_batches(ROWS_AT_ONCE)
    else:
        content = pa.memory_map(str(path))
        is_file = content.read(6) == b"ARROW1"
        content.seek(0)
        batches = (
            pa.ipc.open_file(content).read_all().to_batches()
            if is_file
            else pa.ipc.open_stream(content)
        )
    pieces = (b.slice(i, ROWS_AT_ONCE) for b in batches for i in range(0, len(b), ROWS_AT_ONCE))
    for number, record in enumerate(chain.from_iterable(p.to_pylist() for p in pieces), 1):
        yield f"{path} row {number}", record


def file_records(path: Path, is_header: IsHeader, skips: Skips) -> Iterator[Record]:
    kind = suffix(path)
    try:
        if kind in TABLE_SUFFIXES:
            yield from table_records(path, is_header, skips)
        elif kind in (".parquet", ".arrow"):
            yield from arrow_records(path)
        elif kind == ".txt" and not next(lines(path), "").startswith("{"):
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
        yield f"{source} row {number}", record
