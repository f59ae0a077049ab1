"""Any data file to its raw records: which reader takes it, and what its damage costs."""

import csv
from collections.abc import Iterator
from pathlib import Path

from blockdraft.console import note
from blockdraft.errors import first_line
from blockdraft.sources.example import Skips
from blockdraft.sources.files.arrow_files import arrow_records
from blockdraft.sources.files.json_files import holds_json, json_records
from blockdraft.sources.files.tables import csv_records, workbook_records
from blockdraft.sources.files.text_files import (
    NOT_UTF8,
    WINDOWS,
    UnusableFile,
    encoding_of,
    has_bad_byte,
    read_lines,
)
from blockdraft.sources.records import HeaderScore, Record, suffix

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".traj")
CSV_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
ARROW_SUFFIXES = (".parquet", ".arrow")
DATA_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *WORKBOOK_SUFFIXES, *ARROW_SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".7z", ".rar")
CUT_SHORT = "it is cut short"


def announced_encoding(path: Path, skips: Skips) -> str:
    """The bytes of a short file do not tell one code page from another, so the user is told."""
    encoding = encoding_of(path, may_be_windows=True)
    if encoding == WINDOWS and not skips.quiet:
        note(
            f"Warning: {path} is not UTF-8, and is read as Windows-1252. If `blockdraft inspect` "
            "shows wrong letters, it is in another code page or has a damaged byte: save it as "
            "UTF-8."
        )
    return encoding


def text_records(path: Path, encoding: str, skips: Skips) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        where = f"{path} line {number}"
        prompt = line.rstrip().removeprefix("\ufeff")
        is_fence = prompt.startswith("```") and (prompt == "```" or prompt[3:].isalpha())
        is_binary = "\0" in prompt.rstrip("\0")  # or UTF-16 without its byte-order mark
        if is_binary or has_bad_byte(prompt):
            skips.add(where, NOT_UTF8)
        elif prompt and not is_fence:
            yield Record(where, {"prompt": prompt})


def records_by_kind(path: Path, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    kind = suffix(path)
    if kind in ARCHIVE_SUFFIXES:
        raise UnusableFile(path, "is an archive of files", "Unpack it, and name the folder.")
    if kind in CSV_SUFFIXES:
        return csv_records(path, announced_encoding(path, skips), score, skips)
    if kind in WORKBOOK_SUFFIXES:
        return workbook_records(path, score, skips)
    if kind in ARROW_SUFFIXES:
        return arrow_records(path)
    if kind == ".txt" and not holds_json(path):
        return text_records(path, announced_encoding(path, skips), skips)
    return json_records(path, score, skips)


def file_records(path: Path, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    try:
        yield from records_by_kind(path, score, skips)
    except EOFError:
        skips.add(f"the end of {path}", CUT_SHORT)
    except UnicodeError as error:
        raise UnusableFile(path, "is damaged UTF-16 text", "Save it as UTF-8.") from error
    except (OSError, RecursionError, csv.Error) as error:
        problem = f"cannot be read ({first_line(error)})"
        raise UnusableFile(path, problem, "Export it again.") from error
