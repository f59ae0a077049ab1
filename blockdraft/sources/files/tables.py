"""CSV, TSV and spreadsheets to records, as programs and people save them."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from blockdraft.console import note
from blockdraft.errors import first_line
from blockdraft.sources.example import Skips
from blockdraft.sources.fields import normalize_name
from blockdraft.sources.files.compression import open_seekable
from blockdraft.sources.files.text_files import (
    MAX_RECORD,
    NOT_UTF8,
    UnusableFile,
    has_bad_byte,
    read_lines,
)
from blockdraft.sources.records import HeaderScore, Record

DELIMITERS = ",;\t|"
HEADER_ROWS = 20  # a title may stand above the header
LONGEST_NAME = 500  # of a column
CODE_FENCE = ["```"]  # the row that closes a table pasted from Markdown

Row = tuple[str, list[str]]  # its place and its cells


class Header(NamedTuple):
    score: int
    row: int


def find_header(top_rows: list[list[str]], score: HeaderScore) -> Header:
    """The earliest row with the best score, or else the first row."""
    best = Header(0, 0)
    widths_above = set()
    for row, cells in enumerate(top_rows):
        width = len([cell for cell in cells if cell.strip()])
        known_columns = score(cells)
        # Under a row of the same width, a lone word such as "question" is a value.
        is_data = known_columns == 1 and width > 1 and width in widths_above
        if known_columns > best.score and not is_data:
            best = Header(known_columns, row)
        widths_above.add(width)
    return best


def has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def names_in(cells: list[str]) -> list[str]:
    # Files that were joined end to end have a byte-order mark, and then a quote, before a header.
    return sorted(normalize_name(cell).strip('\ufeff"') for cell in cells if cell.strip())


def check_repeats(path: Path, columns: list[str], score: HeaderScore, skips: Skips) -> None:
    names = names_in(columns)
    for name, count in Counter(names).items():
        if count == 1:
            continue
        if score([name]) or score([other for other in names if other != name]) < score(names):
            problem = f"has {count} columns called {name:.80}"
            raise UnusableFile(path, problem, "Rename all but the one to read.")
        if not skips.quiet:
            note(f"Warning: {path} has {count} columns called {name:.80}. The last one is read.")


def row_records(
    path: Path, columns: list[str], rows: Iterable[Row], score: HeaderScore, skips: Skips
) -> Iterator[Record]:
    check_repeats(path, columns, score, skips)
    names = names_in(columns)
    for where, cells in rows:
        if not has_text(cells) or cells == CODE_FENCE:
            continue
        is_short = max(map(len, cells)) <= LONGEST_NAME
        if is_short and names_in(cells) == names:  # the header again, perhaps in another order
            columns = [cell.strip('\ufeff"') for cell in cells]
        elif any(map(has_bad_byte, cells)):
            skips.add(where, NOT_UTF8)
        else:
            missing = [""] * (len(columns) - len(cells))
            yield Record(where, dict(zip(columns, cells + missing, strict=False)))


def find_delimiter(top_lines: list[str], score: HeaderScore) -> tuple[str, Header]:
    headers = {}
    for delimiter in DELIMITERS:
        rows = [next(csv.reader([line], delimiter=delimiter), []) for line in top_lines]
        headers[delimiter] = find_header(rows, score)
    best = max(headers, key=lambda each: (headers[each].score, -headers[each].row))
    if not headers[best].score:
        best = max(DELIMITERS, key=top_lines[0].count)
    return best, headers[best]


def csv_rows(
    path: Path, lines: Iterable[str], first: int, delimiter: str, is_padded: bool, skips: Skips
) -> Iterator[Row]:
    """The header, which is on line `first`, and the rows that fit it."""
    last_line = ""

    def remembered() -> Iterator[str]:
        nonlocal last_line  # the csv module does not give back a line that it refuses
        for line in lines:
            last_line = line.rstrip("\n")
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    columns = next(reader, [])
    yield f"{path} line {first}", columns
    while True:
        lines_before = reader.line_num
        line = first + lines_before
        where = f"{path} line {line}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > lines_before + 1:  # the open quote has swallowed the next rows
                problem = f"has a broken quote ({error})"
                raise UnusableFile(path, problem, "Close it.", line) from error
            if delimiter != "\t":
                skips.add(where, f"its quotes are broken ({error})")
                continue
            cells = last_line.split("\t")  # many writers of TSV never quote
        if not has_text(cells[len(columns) :]):
            yield where, cells
        elif len(columns) == 1 and reader.line_num == lines_before + 1 and last_line[0] != '"':
            yield where, [last_line]  # a header of one column does not show its delimiter
        else:
            reason = f"it has more cells than the header; quote text that holds {delimiter!r}"
            skips.add(where, reason)


def csv_records(path: Path, encoding: str, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD)
    top_lines: list[str] = []
    with suppress(EOFError):  # the reading of the rows meets it again
        top_lines.extend(islice(read_lines(path, encoding), HEADER_ROWS))
    delimiter, header = find_delimiter(top_lines or [""], score)
    # Code starts with spaces, so they are padding only if the header is padded too.
    is_padded = bool(top_lines) and f"{delimiter} " in top_lines[header.row]
    lines = islice(read_lines(path, encoding), header.row, None)
    rows = csv_rows(path, lines, header.row + 1, delimiter, is_padded, skips)
    _, columns = next(rows)
    yield from row_records(path, columns, rows, score, skips)


def cell_text(cell: Any) -> str:
    """As the cell would stand in a CSV file. A spreadsheet stores 7 as 7.0."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return str(cell).replace("\r\n", "\n")


def visible_sheets(path: Path) -> Iterator[tuple[str, Iterator[list[str]]]]:
    """The name and the rows of each."""
    with open_seekable(path) as file:
        try:
            workbook = CalamineWorkbook.from_filelike(file)
            for each in workbook.sheets_metadata:
                if each.typ != SheetTypeEnum.WorkSheet or each.visible != SheetVisibleEnum.Visible:
                    continue
                sheet = workbook.get_sheet_by_name(each.name, load_merged_cells=False)
                if sheet.start is not None:
                    yield each.name, (list(map(cell_text, row)) for row in sheet.iter_rows())
        except CalamineError as error:
            raise OSError(first_line(error)) from error


def workbook_records(path: Path, score: HeaderScore, skips: Skips) -> Iterator[Record]:
    """Every sheet that has a prompt column. If none has, the headers alone, for the error."""
    without_prompts = []
    has_prompts = False
    for name, cells in visible_sheets(path):
        top_rows = list(islice(cells, HEADER_ROWS))
        header = find_header(top_rows, score)
        if not header.score:
            without_prompts.append((f"{path} sheet {name}", top_rows))
            continue
        has_prompts = True
        below = enumerate(chain(top_rows[header.row + 1 :], cells), header.row + 2)
        rows = ((f"{path} sheet {name} row {number}", row) for number, row in below)
        yield from row_records(path, top_rows[header.row], rows, score, skips)
    for where, top_rows in without_prompts:
        if has_prompts:
            skips.add(where, "it has no known prompt column")
        else:
            names = next((row for row in top_rows if has_text(row)), [])
            yield Record(where, dict.fromkeys(names, ""))
