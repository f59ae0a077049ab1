"""Open a draft in any format. Each is first put into the keys and names of the DFlash one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers.utils import cached_file

from blockdraft.draft.config import DraftConfig
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError, first_line
from blockdraft.files import check_version, read_json
from blockdraft.formats import gguf_file, speculators
from blockdraft.formats.bounds import check_values
from blockdraft.formats.dflash import SHORTLIST, VERSION, Origin, config_from_json
from blockdraft.quant.storage import dequantized
from blockdraft.target.identity import Identity
from blockdraft.target.loading import explained, locate
from blockdraft.target.weights import find, read_tensors

UNFINISHED = "unfinished_export"  # a key of the config.json that stands in while an export runs
DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    StrictDataclassError,
    TypeError,
    ValueError,
)


@contextmanager
def explained_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(f"{path} is damaged at {first_line(error)}. Restore the file.") from error


def locate_draft(name: str, option: str) -> str:
    """The absolute path of a GGUF file or a folder, or a hub name as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if gguf_file.is_gguf(path) else locate(name, option)


def read_keys(name: str, option: str) -> tuple[dict[str, Any], Path]:
    """The keys as they are stored, and their file."""
    location = locate_draft(name, option)
    path = Path(location)
    if path.is_file():
        return gguf_file.read_keys(path), path
    with explained(name, option):
        path = Path(cached_file(location, "config.json"))
    stored = read_json(path)
    if UNFINISHED in stored:
        raise InputError(f"{name} holds an export that did not finish. Repeat `blockdraft export`.")
    return stored, path


def read_config(name: str, option: str = "--draft") -> tuple[DraftConfig, Origin | None]:
    """A draft's shape and origin, without loading its weights."""
    stored, path = read_keys(name, option)
    with explained_damage(path):
        origin = None
        if ours := stored.get("blockdraft"):
            check_version(ours["format_version"], VERSION, path)
            origin = Origin.from_json(ours)
        if speculators.KIND in stored:
            if origin is None and (verifier := speculators.verifier(stored)):
                origin = Origin(Identity(verifier))
            stored = speculators.as_dflash(stored, path)
        config = config_from_json(stored, path)
        check_values(config)
    return config, origin


def checked_shortlist(tokens: Any, vocab_size: int, where: object) -> list[int] | None:
    if tokens is None:
        return None
    is_ids = isinstance(tokens, list) and all(type(token) is int for token in tokens)
    if not (is_ids and tokens and min(tokens) >= 0 and max(tokens) < vocab_size):
        raise InputError(f"{where} does not list this draft's tokens. Restore it, or delete it.")
    return sorted(set(tokens))


def check_tensors(draft: Draft, tensors: dict[str, torch.Tensor], name: str) -> None:
    needed = {key: tensor.shape for key, tensor in draft.state_dict().items()}
    found = {key: tensor.shape for key, tensor in tensors.items()}
    wrong = [key for key in needed | found if needed.get(key) != found.get(key)]
    if wrong:
        raise InputError(
            f"The weights of {name} do not match its config, starting with {min(wrong)}. "
            "Restore the files that were saved together."
        )


def load_draft(name: str, option: str = "--draft") -> Draft:
    config, _ = read_config(name, option)
    stored, path = read_keys(name, option)
    location = locate_draft(name, option)
    if Path(location).is_file():
        tensors = gguf_file.read_tensors(path)
        shortlist = stored.get("shortlist")
        shortlist_path: Path | None = path
    else:
        with explained(name, option):
            tensors = dequantized(read_tensors(location), torch.bfloat16)
            shortlist_path = find(location, SHORTLIST)
        shortlist = read_json(shortlist_path).get("tokens") if shortlist_path else None
    if speculators.KIND in stored:
        for key in speculators.TARGETS_TENSORS:
            tensors.pop(key, None)
    tensors = {re.sub("_codebook$", "_codebook.weight", k): v for k, v in tensors.items()}
    with explained_damage(path), torch.device("meta"):  # a damaged size takes no memory
        check_tensors(Draft(config), tensors, name)
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
        draft = Draft(config)
    draft.load_state_dict(tensors, assign=True)
    draft.shortlist = checked_shortlist(shortlist, config.vocab_size, shortlist_path)
    return draft.requires_grad_(False)
