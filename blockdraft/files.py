"""Writes that survive a kill and spare the user's files, and reads that notice damage."""

import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
from safetensors import SafetensorError

from blockdraft.errors import InputError, first_line

if TYPE_CHECKING:
    from torch import Tensor

SCRATCH_SUFFIX = "." + "[0-9a-f]" * 8 + ".partial"  # as a glob pattern
LARGEST_RESULTS = 2**28  # bytes; a larger file is not read to see whether it is ours


def scratch_folder(path: Path) -> Path:
    """A new name beside `path`, which `remove_scratch` knows."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")


@contextmanager
def explained_write(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(f"Cannot write {path}: {first_line(error)}") from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is complete and on disk.

    It lies in a folder of its own, which also catches the temporary files that libraries make.
    """
    folder = scratch_folder(path)
    scratch = folder / "content"
    try:
        with explained_write(path):
            folder.mkdir(parents=True)
            scratch.touch()
            mode = scratch.stat().st_mode
            yield scratch
            scratch.chmod(mode)  # safetensors makes its files private, whatever the umask
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_scratch(folder: Path, name: str | None = None) -> None:
    """Remove what killed writes left in a folder: all, or those of the file with this name."""
    for leftover in folder.glob("." + (glob.escape(name) if name else "*") + SCRATCH_SUFFIX):
        if leftover.is_dir():
            shutil.rmtree(leftover, ignore_errors=True)
        else:
            leftover.unlink(missing_ok=True)


def is_replaceable(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Whether a write here would lose nothing of the user's."""
    if not path.exists():
        return True
    return path.is_file() and (path.stat().st_size == 0 or is_ours(path))


def check_writable(path: Path, option: str) -> None:
    """Refuse now a result file that could not be written after long work."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write to {path}. Give {option} a file in a writable folder.")


def claim_output(path: Path, option: str, is_ours: Callable[[Path], bool], kind: str) -> None:
    """Refuse an output file, unless it is new or an earlier one of the same `kind`."""
    check_writable(path, option)
    if not is_replaceable(path, is_ours):
        raise InputError(
            f"{path} is not an earlier {kind}, and would be lost. Give {option} another file."
        )
    remove_scratch(path.parent, path.name)


def has_keys(path: Path, *keys: str) -> bool:
    """Whether a file holds a JSON object with these keys."""
    try:
        value = json.loads(path.read_bytes()) if path.stat().st_size < LARGEST_RESULTS else None
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(value, dict) and all(key in value for key in keys)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore the file.")
    return value


def check_version(found: object, supported: int, where: object) -> None:
    if found is None:
        raise InputError(
            f"{where} has no format version, so blockdraft did not write it. "
            "Move it away, or use another folder."
        )
    if found != supported:
        raise InputError(
            f"{where} has format version {found}, and this release reads version {supported}. "
            "Upgrade blockdraft."
        )


def digest(*values: Any) -> str:
    """A name for JSON values that is the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:24]


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def tensor_checksum(tensors: Mapping[str, "Tensor"], text: str = "") -> str:
    """Of tensors on the CPU, with their names and shapes, and of a text stored beside them."""
    import torch  # the readers of sources use this module too, and need no torch

    checksum = xxhash.xxh3_64(text.encode())
    for name, tensor in sorted(tensors.items()):
        checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        checksum.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
