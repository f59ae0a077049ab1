"""CSV and TSV, as programs, spreadsheets and people save them."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

from blockdraft.errors import InputError
from blockdraft.sources.example import Skips
from blockdraft.sources.text_files import MAX_RECORD, read_lines

HeaderScore = Callable[[list[str]], int]  # 1 with a prompt column, 2 with an answer's too

DELIMITERS = ",;\t|"
HEADER_ROWS = 20  # a title may stand above the header


def find_header(top: list[str], score: HeaderScore) -> tuple[int, str]:
    """Its row and the delimiter.

    Under a row of its own width, one known word is data. Two make a header below a title.
    """
    best = 0, 0, max(DELIMITERS, key="".join(top[:1]).count)
    for delimiter in DELIMITERS:
        widths = set()
        for row, line in enumerate(top):
            cells = next(csv.reader([line], delimiter=delimiter), [])
            width = sum(bool(cell.strip()) for cell in cells)
            found = score(cells)
            found = 0 if found == 1 and width > 1 and width in widths else found
            best = (found, -row, delimiter) if found and (found, -row) > best[:2] else best
            widths.add(width)
    return -best[1], best[2]


def table_records(
    path: Path, score: HeaderScore, skips: Skips
) -> Iterator[tuple[str, dict[str, str]]]:
    csv.field_size_limit(MAX_RECORD)
    top = list(islice(read_lines(path), HEADER_ROWS))
    (start, delimiter), last = find_header(top, score), [""]
    # Code starts with spaces, so they are padding only if the header is padded too.
    padded = f"{delimiter} " in "".join(top[start : start + 1])

    def rest() -> Iterator[str]:
        for line in islice(read_lines(path), start, None):
            last[0] = line
            yield line

    reader = csv.reader(rest(), delimiter=delimiter, skipinitialspace=padded, strict=True)
    header = next(reader, [])
    while True:
        before = reader.line_num
        where = f"{path} line {start + before + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            if reader.line_num > before + 1:  # the rows after it would be lost
                raise InputError(f"{where} has a broken quote ({error}). Close it.") from error
            if delimiter != "\t":
                skips.add(where, f"its quotes are broken ({error})")
                continue
            row = last[0].rstrip("\n").split("\t")  # many writers of TSV never quote
        if row is None:
            return
        if any(cell.strip() for cell in row[len(header) :]):
            skips.add(
                where, f"it has more cells than the header; quote text that holds {delimiter!r}"
            )
        elif any(cell.strip() for cell in row) and row not in (header, ["```"]):
            yield where, dict(zip(header, chain(row, [""] * len(header)), strict=False))
