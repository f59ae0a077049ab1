"""The files in which vLLM hands over hidden states.

A reply names its file before the file exists. vLLM holds an exclusive lock on FILE.lock until it
has written it, and leaves both for the client to delete.
"""

import fcntl
import time
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from blockdraft.errors import InputError

APPEARING_SECONDS = 10  # a network file system may show a new file late
WRITING_SECONDS = 120
POLL_SECONDS = 0.01


def named_file(reply: Any) -> Path | None:
    match reply:
        case {"kv_transfer_params": {"hidden_states_path": str(path)}}:
            return Path(path)
    return None


def take_states(path: Path, ids: list[int]) -> Tensor:
    """Read the file and delete it. [tokens, layers, hidden]"""
    states = take(path, ids, is_read=True)
    assert states is not None
    return states


def discard(body: dict[str, Any], reply: Any) -> None:
    """vLLM also writes a file for a request that only wants an answer."""
    if path := named_file(reply):
        take(path, body["prompt"], is_read=False)


def take(path: Path, ids: list[int], is_read: bool) -> Tensor | None:
    """The server chooses the path, so a file is deleted only if it holds this prompt's states."""
    lock = Path(f"{path}.lock")
    try:
        wait_for(path, lock)
        # Not mapped, or a deleted file would keep its room on the disk.
        with safe_open(path, "pt", backend="pread") as file:
            if file.get_tensor("token_ids").tolist() != ids:
                raise InputError(f"{path} is of another prompt than its request. Check --server.")
            states = file.get_tensor("hidden_states") if is_read else None
        path.unlink()
        lock.unlink(missing_ok=True)
    except SafetensorError as error:
        raise InputError(f"{path} holds no hidden states ({error}). Check --server.") from error
    except PermissionError as error:
        raise InputError(
            f"Cannot read and delete {path}, which vLLM wrote. Run both as the same user."
        ) from error
    return states


def wait_for(path: Path, lock: Path) -> None:
    begun = time.monotonic()
    released = begun
    while True:
        now = time.monotonic()
        if is_held(lock):
            released = now
        elif path.is_file():
            path.open("rb").close()  # safetensors would call an unreadable file missing
            return
        if now - begun > WRITING_SECONDS:
            raise TimeoutError(f"it did not write {path} within {WRITING_SECONDS} s")
        if now - released > APPEARING_SECONDS:
            break
        time.sleep(POLL_SECONDS)
    if path.suffix == ".safetensors" and lock.is_file() and lock.stat().st_size == 0:
        lock.unlink()
        raise OSError(f"it failed to write a file in {path.parent}, whose disk may be full")
    raise InputError(
        f"vLLM wrote {path}, which this process does not see. Set its shared_storage_path to a "
        "folder that it shares, under the same path, with every process of this job."
    )


def is_held(lock: Path) -> bool:
    if not lock.is_file():  # a server may be set to use none
        return False
    with lock.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
