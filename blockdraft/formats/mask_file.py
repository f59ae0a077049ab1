"""A draft's own vector for the mask token, which engines read from mask_embedding.pt.

That file is a pickle, so we open one only if the user allows it. A draft that we write has the file
for the engines, and for us the same values in its config, with the file's checksum.
"""

import hashlib
import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blockdraft.draft.config import DraftConfig
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.files import atomic

NAME = "mask_embedding.pt"
TENSOR = "mask_embedding"  # in a draft's state
COPY = "mask_embedding_copy"  # the key in config.json


def write(folder: Path, draft: Draft) -> dict[str, Any]:
    """Returns what to add to the config."""
    if draft.mask_embedding is None:
        return {}
    vector = draft.mask_embedding.detach().cpu().clone()
    content = io.BytesIO()  # in a file, torch would store the scratch name too
    torch.save({"mask_token_id": draft.config.mask_token_id, "embedding": vector}, content)
    with atomic(folder / NAME) as scratch:
        scratch.write_bytes(content.getvalue())
    checksum = hashlib.sha256(content.getvalue()).hexdigest()
    return {COPY: {"sha256": checksum, "values": vector.tolist()}}


def is_copied(path: Path, stored: dict[str, Any]) -> bool:
    """Whether this config holds the file's values."""
    copy = stored.get(COPY)
    if not isinstance(copy, dict):
        return False
    with path.open("rb") as file:
        return copy.get("sha256") == hashlib.file_digest(file, "sha256").hexdigest()


def check_allowed(path: Path, stored: dict[str, Any], allow_pickle: bool) -> None:
    if not allow_pickle and not is_copied(path, stored):
        raise InputError(
            f"{path} is a pickle, which can run code. Add --allow-pickle if you trust its source."
        )


def read(path: Path | None, stored: dict[str, Any], config: DraftConfig) -> Tensor:
    """Only after `check_allowed`."""
    if path is None or is_copied(path, stored):
        return torch.tensor(stored[COPY]["values"], dtype=torch.float32)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors. Restore the file."
        ) from error
    if not isinstance(state, dict):  # vLLM also takes the bare vector
        state = {"embedding": state}
    if state.get("per_position"):
        raise InputError(f"{path} sets per_position. Use a draft with one mask vector.")
    if state.get("mask_token_id", config.mask_token_id) != config.mask_token_id:
        raise InputError(
            f"{path} is for another mask_token_id than {config.mask_token_id}. "
            "Restore the files that were saved together."
        )
    vector = state.get("embedding")
    if not isinstance(vector, Tensor) or vector.numel() != config.hidden_size:
        raise InputError(
            f"{path} holds no embedding of {config.hidden_size} values. Restore the file."
        )
    return vector.detach().flatten()
