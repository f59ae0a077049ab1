"""JSON, CSV, Parquet and Arrow files and hub datasets to raw records, each with its place."""

import csv
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from blockdraft.errors import InputError, first_line
from blockdraft.sources.example import Skips
from blockdraft.sources.text_files import (
    MAX_DEPTH,
    MAX_RECORD,
    json_values,
    open_bytes,
    open_text,
    parse_if_json,
    read_lines,
)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".arrow")
ARROW_FILE_MAGIC = b"ARROW1"
ROWS_AT_ONCE = 1024
DELIMITERS = ",;\t|"
HEADER_ROWS = 20  # a title may stand above the header
CODE_FENCE = ["```"]  # the row that closes a table pasted from Markdown
TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"

# How many of the two columns, the prompt's and the answer's, a row names. 0 without the prompt's.
HeaderScore = Callable[[list[str]], int]


class Record(NamedTuple):
    where: str  # the file and line, for messages to the user
    value: Any


class Header(NamedTuple):
    row: int
    delimiter: str


def suffix(path: Path) -> str:
    """The suffix in lower case, and for a gzipped file the one before ".gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def opening_lines(path: Path) -> tuple[str, str]:
    """The first two lines that are not blank. The second keeps its indentation."""
    with open_text(path, "surrogateescape") as file:
        # Not `read_lines`, which refuses long lines: an array on one line may be of any length.
        lines = iter(lambda: file.readline(MAX_RECORD), "")
        not_blank = (line for line in lines if line.strip())
        first = next(not_blank, "")
        second = next(not_blank, "") if first.endswith("\n") else ""
    return first.strip(), second.rstrip()


def is_json_document(path: Path) -> bool:
    """Whether the file is an array or indented objects, and not JSON Lines."""
    first, second = opening_lines(path)
    is_unfinished = first.endswith(("{", "[", ","))
    if first.startswith("{"):
        if first == "{" or first.endswith("["):
            return True
        # If another object follows, this is JSON Lines whose first line was cut.
        return is_unfinished and not second.startswith("{")
    if first.startswith("["):
        # JSON Lines may start with "[" too: a list of messages, or a banner such as "[INFO]".
        if is_unfinished or not second:
            return True
        return second[0].isspace() or second.startswith((",", "]"))
    return False


def json_records(path: Path, skips: Skips) -> Iterator[Record]:
    """JSON Lines, or one JSON document, whatever the file is called."""
    if is_json_document(path):
        for number, (line, value) in enumerate(json_values(path), 1):
            yield Record(f"{path} line {line} (record {number})", value)
        return
    for number, raw_line in enumerate(read_lines(path), 1):
        # Files that were joined end to end carry a byte-order mark in the middle.
        text = raw_line.strip().removeprefix("\ufeff")
        if not text:
            continue
        where = f"{path} line {number}"
        try:
            value = json.loads(text)
        except RecursionError:
            skips.add(where, TOO_DEEP)
        except ValueError:
            skips.add(where, "it is not valid JSON")
        else:
            yield Record(where, value)


def find_header(top_lines: list[str], score: HeaderScore) -> Header:
    """The earliest row with the best score under any delimiter, or else the first row."""
    scores: dict[Header, int] = {}
    for delimiter in DELIMITERS:
        widths_above = set()
        for row, line in enumerate(top_lines):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            width = len([cell for cell in cells if cell.strip()])
            known_columns = score(cells)
            # Under a row of the same width, a lone word such as "question" is a value.
            is_data = known_columns == 1 and width > 1 and width in widths_above
            if known_columns and not is_data:
                scores[Header(row, delimiter)] = known_columns
            widths_above.add(width)
    if scores:
        return max(scores, key=lambda header: (scores[header], -header.row))
    first_row = top_lines[0] if top_lines else ""
    return Header(0, max(DELIMITERS, key=first_row.count))


def table_records(path: Path, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    """CSV and TSV, as programs, spreadsheets and people save them."""
    csv.field_size_limit(MAX_RECORD)
    top_lines = list(islice(read_lines(path), HEADER_ROWS))
    if not top_lines:
        return
    header_row, delimiter = find_header(top_lines, score)
    # Code starts with spaces, so they are padding only if the header is padded too.
    is_padded = f"{delimiter} " in top_lines[header_row]
    last_line = ""

    def table_lines() -> Iterator[str]:
        nonlocal last_line  # the csv module does not give back a line that it refuses
        for line in islice(read_lines(path), header_row, None):
            last_line = line
            yield line

    reader = csv.reader(table_lines(), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    columns = next(reader, [])
    while True:
        row_start = reader.line_num + 1
        where = f"{path} line {header_row + row_start}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > row_start:  # the open quote has swallowed the rows after it
                raise InputError(f"{where} has a broken quote ({error}). Close it.") from error
            if delimiter != "\t":
                skips.add(where, f"its quotes are broken ({error})")
                continue
            cells = last_line.rstrip("\n").split("\t")  # many writers of TSV never quote
        if has_text(cells[len(columns) :]):
            reason = f"it has more cells than the header; quote text that holds {delimiter!r}"
            skips.add(where, reason)
        elif has_text(cells) and cells not in (columns, CODE_FENCE):
            missing = [""] * (len(columns) - len(cells))
            yield Record(where, dict(zip(columns, cells + missing, strict=False)))


def has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def as_json(value: Any) -> Any:
    """A cell of a typed table, in JSON's types."""
    if isinstance(value, dict):
        # Arrow gives each object of a column the keys of all the others, as nulls.
        return {str(key): as_json(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [as_json(each) for each in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | None) else str(value)


def record_batches(path: Path, kind: str) -> Iterator[pa.RecordBatch]:
    if path.suffix.lower() == ".gz":  # both formats keep an index at their end, so readers seek
        with tempfile.NamedTemporaryFile() as unpacked, open_bytes(path) as packed:
            shutil.copyfileobj(packed, unpacked)
            unpacked.flush()
            yield from record_batches(Path(unpacked.name), kind)
    elif kind == ".parquet":
        yield from pq.ParquetFile(path).iter_batches(ROWS_AT_ONCE)
    else:
        content = pa.memory_map(str(path))
        is_file_format = content.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
        content.seek(0)
        if is_file_format:
            yield from pa.ipc.open_file(content).read_all().to_batches()
        else:
            yield from pa.ipc.open_stream(content)


def arrow_rows(path: Path) -> Iterator[dict[str, Any]]:
    for batch in record_batches(path, suffix(path)):
        # One batch may hold the whole file, which is too much to convert at once.
        for start in range(0, len(batch), ROWS_AT_ONCE):
            yield from batch.slice(start, ROWS_AT_ONCE).to_pylist(maps_as_pydicts="lossy")


def arrow_records(path: Path) -> Iterator[Record]:
    try:
        for number, row in enumerate(arrow_rows(path), 1):
            yield Record(f"{path} row {number}", as_json(row))
    except (ValueError, OverflowError) as error:  # a cell that its type cannot hold
        raise OSError(first_line(error)) from error


def holds_json(path: Path) -> bool:
    first, _ = opening_lines(path)
    if first in ("{", "[") or first.startswith('{"'):
        return True
    return isinstance(parse_if_json(first), dict | list)


def file_records(path: Path, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    kind = suffix(path)
    try:
        if kind in TABLE_SUFFIXES:
            yield from table_records(path, score, skips)
        elif kind in (".parquet", ".arrow"):
            yield from arrow_records(path)
        elif kind == ".txt" and not holds_json(path):
            for number, line in enumerate(read_lines(path), 1):
                if line.strip():
                    yield Record(f"{path} line {number}", {"prompt": line.rstrip()})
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
    split = parts[-1] if parts else "train"
    config = parts[-2] if len(parts) > 1 else None
    try:
        rows = datasets.load_dataset(name, config, split=split)
    except Exception as error:  # its errors share no base class
        raise InputError(
            f"{source} is no file or folder here, and datasets cannot load it: "
            f"{first_line(error)}. Check the path, or write NAME:CONFIG:SPLIT."
        ) from error
    for number, row in enumerate(rows, 1):
        yield Record(f"{source} row {number}", as_json(row))
