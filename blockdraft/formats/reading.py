"""Open a draft in any format. Each is first put into the keys and names of the DFlash one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from blockdraft.console import note
from blockdraft.draft.config import DraftConfig, MarkovConfig
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError, first_line
from blockdraft.files import check_version, read_json
from blockdraft.formats import dspark, gguf_file, mask_file, speculators, tables, variants
from blockdraft.formats.bounds import check_values
from blockdraft.formats.dflash import (
    OWN_MASK,
    SHORTLIST,
    VERSION,
    Origin,
    config_from_json,
    merged_keys,
)
from blockdraft.quant.storage import dequantized
from blockdraft.target.identity import Identity
from blockdraft.target.loading import explained, locate
from blockdraft.target.weights import INDEX, WEIGHTS, find, indexed_files, read_tensors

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


def our_name(name: str) -> str:
    """Of a stored tensor."""
    return re.sub("_codebook$", "_codebook.weight", name.removeprefix("model."))


def read_shapes(location: str) -> dict[str, list[int]]:
    """From the headers of a folder's weights. Missing or cut ones are for `load_draft` to name."""
    index = find(location, INDEX)
    shapes = {}
    for file in indexed_files(index) if index else {WEIGHTS}:
        if (path := find(location, file)) is None:
            return {}
        try:
            with safe_open(path, "pt") as tensors:
                for name in list(tensors.keys()):
                    shapes[our_name(name)] = tensors.get_slice(name).get_shape()
        except SafetensorError:
            return {}
    return shapes


def with_contents(
    stored: dict[str, Any], shapes: dict[str, list[int]], where: object
) -> dict[str, Any]:
    """Add what few configs state: which tables the weights hold, and which confidence head."""
    keys = merged_keys(stored, where)
    return stored | tables.found_keys(keys, shapes) | dspark.confidence_keys(keys, shapes)


def checked_config(stored: dict[str, Any], where: object) -> DraftConfig:
    config = config_from_json(stored, where)
    keys = merged_keys(stored, where)
    variants.check_usual(keys, where)
    check_values(config)
    variants.check_rope(stored, config.head_dim, where)
    variants.check_layers(keys, config.windows, where)
    if config.draft_vocab_size and config.architecture == "dflash2":
        raise InputError(
            f"{where} has a draft_vocab_size of its own. "
            "Use a DFlash2 draft with the whole vocabulary."
        )
    if config.draft_vocab_size and not config.own_lm_head:
        raise InputError(
            f"{where} has a draft_vocab_size of its own, and its weights have no lm_head. "
            "Restore the files that were saved together."
        )
    return config


def read_config(
    name: str, option: str = "--draft", allow_pickle: bool = False
) -> tuple[DraftConfig, Origin | None]:
    """A draft's shape and origin, without loading its weights."""
    stored, path = read_keys(name, option)
    location = locate_draft(name, option)
    shapes: dict[str, list[int]] = {}
    own_mask = mask_file.COPY in stored
    if not Path(location).is_file():
        with explained(name, option):
            if pickle := find(location, mask_file.NAME):
                mask_file.check_allowed(pickle, stored, allow_pickle)
                own_mask = True
            shapes = read_shapes(location)
    with explained_damage(path):
        origin = None
        if ours := stored.get("blockdraft"):
            check_version(ours["format_version"], VERSION, path)
            origin = Origin.from_json(ours)
        if speculators.KIND in stored:
            if origin is None and (verifier := speculators.verifier(stored)):
                origin = Origin(Identity(verifier))
            stored = speculators.as_dflash(stored, path)
        if shapes:
            stored = with_contents(stored, shapes, path)
        config = checked_config(stored | {OWN_MASK: own_mask}, path)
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


def needed_tensors(
    stored: dict[str, torch.Tensor], config: DraftConfig, name: str
) -> dict[str, torch.Tensor]:
    tensors = {our_name(key): tensor for key, tensor in stored.items()}
    tables.check_mapping(tensors, config, name)
    unused = tables.unused_tensors(config)
    if isinstance(config.head, MarkovConfig) and not config.head.confidence:
        unused |= {key for key in tensors if key.startswith("confidence_head.")}
    if "d2t" in tensors:
        tensors["d2t"] = tensors["d2t"].long()
    return {key: tensor for key, tensor in tensors.items() if key not in unused}


def load_draft(name: str, option: str = "--draft", allow_pickle: bool = False) -> Draft:
    config, _ = read_config(name, option, allow_pickle)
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
    if speculators.KIND in stored and speculators.has_late_state(config):
        note(
            f"speculators trained the rnn head of {name} from the anchor on. It runs here as in "
            "SGLang, from the first guess on, so expect less acceptance until you adapt it."
        )
    tensors = needed_tensors(tensors, config, name)
    if config.own_mask:
        with explained_damage(path):
            vector = mask_file.read(find(location, mask_file.NAME), stored, config)
        tensors[mask_file.TENSOR] = vector.to(tensors.get("norm.weight", vector).dtype)
    with explained_damage(path), torch.device("meta"):  # a damaged size takes no memory
        check_tensors(Draft(config), tensors, name)
    with torch.random.fork_rng(devices=[]):  # loading must not move the caller's random state
        draft = Draft(config)
    draft.load_state_dict(tensors, assign=True)
    draft.shortlist = checked_shortlist(shortlist, config.vocab_size, shortlist_path)
    return draft.requires_grad_(False)
