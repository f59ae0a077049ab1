"""The raw record, with its place, that every file and hub dataset is read into."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from blockdraft.errors import InputError, first_line
from blockdraft.sources.files.compression import unpacked_name
from blockdraft.sources.files.text_files import MAX_DEPTH

TOO_DEEP = f"it nests deeper than {MAX_DEPTH} levels"

# How many of the two columns, the prompt's and the answer's, a row names. 0 without the prompt's.
HeaderScore = Callable[[list[str]], int]


class Record(NamedTuple):
    where: str  # the file and line, for messages to the user
    value: Any


def suffix(path: Path) -> str:
    """The suffix in lower case, and for a compressed file that of its content."""
    return Path(unpacked_name(path.name).lower()).suffix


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
