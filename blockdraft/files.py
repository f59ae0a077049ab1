"""Writes that survive a kill, and reads that check a format's version."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from blockdraft.errors import InputError, first_line


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"Cannot write {path}: {first_line(error)}") from error
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(path: Path, option: str) -> None:
    """Refuse now a result file that could not be written after long work."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to {path}. Give {option} a file in a writable folder.")


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore the file.")
    return value


def check_version(found: object, supported: int, where: object) -> None:
    if found != supported:
        raise InputError(
            f"{where} has format version {found}, and this release reads version {supported}. "
            "Upgrade blockdraft."
        )


def digest(*values: Any) -> str:
    """A name for JSON values that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]
