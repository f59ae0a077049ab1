"""The one error that users are meant to read."""

from collections.abc import Mapping
from typing import Any


class InputError(ValueError):
    """Bad input. The message names the file, line or option, and the fix."""


def first_line(error: BaseException) -> str:
    """Shorten a library's error so that it fits inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")


def refuse_changes(
    stored: Mapping[str, Any], asked: Mapping[str, Any], where: object, advice: str = ""
) -> None:
    """Refuse to continue stored work under settings other than those that made it."""
    changes = [
        f"{key} was {stored[key]!r:.80}, now {value!r:.80}"
        for key, value in asked.items()
        if key in stored and stored[key] != value
    ]
    if changes:
        raise InputError(
            f"{where} was made with other settings: {'; '.join(changes)}. "
            f"Restore them, or choose another --out.{advice}"
        )
