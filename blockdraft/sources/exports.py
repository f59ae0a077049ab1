"""Exports that are one JSON object, such as {"data": [...]} or pandas' tables, to their rows."""

import math
from typing import Any

from blockdraft.config import ColumnSettings
from blockdraft.sources.conversations import (
    LIST_COLUMNS,
    PROMPT_COLUMNS,
    REQUEST_COLUMNS,
    find_column,
)
from blockdraft.sources.fields import Fields, fields_of

WRAPPER_KEYS = ("data", "records", "rows", "items", "examples", "prompts", "requests")


def named_row(row: Any, export: Fields) -> Any:
    """pandas' `orient="split"`, and many databases, list the names once and each row as a list."""
    names = export.get("columns")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return row
    if not isinstance(row, list) or len(row) != len(names):
        return row
    return dict(zip(names, row, strict=True))


def has_row_numbers(value: Any) -> bool:
    """pandas' `to_json` writes a column as an object whose keys are the row numbers."""
    return isinstance(value, dict) and all(key.isdigit() for key in value)


def column_cells(value: Any) -> Any:
    return list(value.values()) if has_row_numbers(value) else value


def is_missing(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def columns_to_rows(fields: Fields, prompt_column: str) -> list[Fields] | None:
    """The rows of an object that holds a whole table by column, or None for any other object."""
    is_numbered = has_row_numbers(fields[prompt_column])
    if prompt_column in LIST_COLUMNS and not is_numbered:  # the turns of one conversation
        return None
    table = {name: column_cells(value) for name, value in fields.items()}
    if not all(isinstance(cells, list) for cells in table.values()):
        return None
    prompts = table[prompt_column]
    if any(len(cells) != len(prompts) for cells in table.values()):
        return None
    if not is_numbered and not all(isinstance(each, str) or is_missing(each) for each in prompts):
        return None
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def nested_rows(value: Any, columns: ColumnSettings) -> list[Any] | None:
    """The records within an export that is one object, such as {"data": [...]}."""
    if not isinstance(value, dict):
        return None
    fields = fields_of(value)
    prompt_column = find_column(fields, columns.prompt_column, PROMPT_COLUMNS + REQUEST_COLUMNS)
    if prompt_column is not None:
        return columns_to_rows(fields, prompt_column)
    for key in WRAPPER_KEYS:
        if isinstance(fields.get(key), list):
            return [named_row(row, fields) for row in fields[key]]
    return None
