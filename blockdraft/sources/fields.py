"""The fields of a record, whatever their letter case and however a table has stored them."""

import ast
import math
import warnings
from functools import lru_cache
from typing import Any

from blockdraft.sources.files.text_files import is_too_deep, parse_if_json
from blockdraft.sources.records import as_json
from blockdraft.target.chat import Refused

Fields = dict[str, Any]

# Some loggers write these in camel case, which is "toolcalls" once it is in lower case.
SNAKE_CASE_KEYS = (
    "conversation_id",
    "custom_id",
    "done_reason",
    "finish_reason",
    "function_call",
    "function_declarations",
    "function_response",
    "generation_config",
    "input_schema",
    "model_parameters",
    "reasoning_content",
    "reasoning_effort",
    "session_id",
    "span_id",
    "status_code",
    "stop_reason",
    "system_instruction",
    "system_prompt",
    "thread_id",
    "tool_call_id",
    "tool_calls",
    "tool_choice",
    "trace_id",
)
TO_SNAKE_CASE = {key.replace("_", ""): key for key in SNAKE_CASE_KEYS}
MAX_LITERAL = 2**20  # characters; Python's parser is slow


def normalize_name(name: object) -> str:
    lowered = str(name).strip().lower()
    return TO_SNAKE_CASE.get(lowered, lowered)


normalize_key = lru_cache(maxsize=1024)(normalize_name)  # a file's records repeat a few keys


def fields_of(record: Any) -> Fields:
    """An object's fields under their normalized names, without null, which pandas writes as NaN."""
    if not isinstance(record, dict):
        raise Refused("an object was expected")
    return {
        normalize_key(key): value
        for key, value in record.items()
        if value is not None and not (isinstance(value, float) and math.isnan(value))
    }


def parse_if_literal(value: Any) -> Any:
    """Like `parse_if_json`, but also for a list or dict as Python prints it, as pandas does."""
    value = parse_if_json(value)
    if not isinstance(value, str) or len(value) >= MAX_LITERAL:
        return value
    if not value.startswith(("[{", "['", "{'")):
        return value
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = as_json(ast.literal_eval(value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) and not is_too_deep(parsed) else value


def object_in(value: Any) -> Fields:
    """The fields of an object, or of its JSON text. Empty for anything else."""
    value = parse_if_json(value)
    return fields_of(value) if isinstance(value, dict) else {}


def objects_in(value: Any) -> list[Fields]:
    return [fields_of(item) for item in value] if isinstance(value, list) else []


def first_object(value: Any) -> Fields:
    """The fields of a list's first item. Empty for anything but a list of objects."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return fields_of(value[0])
    return {}


def has_any(fields: Fields, *keys: str) -> bool:
    return not fields.keys().isdisjoint(keys)


def only(fields: Fields, *keys: str) -> Fields:
    return {key: fields[key] for key in keys if key in fields}


def kind_of(fields: Fields) -> str:
    return normalize_name(fields.get("type", ""))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
