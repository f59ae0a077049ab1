"""Find a target's files and load them, with no pickle and no remote code."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from blockdraft import ranks
from blockdraft.config import LOW_PRECISIONS, Precision
from blockdraft.console import note
from blockdraft.errors import InputError, first_line
from blockdraft.files import read_json
from blockdraft.target.adapter import Target, as_token_ids
from blockdraft.target.decoders import can_fuse
from blockdraft.target.infilling import infill_format
from blockdraft.target.shape import TargetShape, experts_per_token, short_context
from blockdraft.target.text_model import (
    auto_class,
    decoder_of,
    drop_encoders,
    empty_model,
    read_config,
)
from blockdraft.target.weights import (
    find,
    float_quantization,
    load_as_stored,
    load_dequantized,
    load_for_packing,
)

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
CONFIG_FILES = ("config.json", "generation_config.json")
BF16_PAYS_FROM = 256  # the hidden size from which bf16 is faster on a CPU with bf16 units


def default_device() -> torch.device:
    if not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def pick_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Of the target. The low precisions concern only a draft's training."""
    if precision == "auto" or precision in LOW_PRECISIONS:
        fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    if precision not in ("fp32", "bf16"):
        raise InputError(
            f"--precision must be one of {', '.join(get_args(Precision))}, not {precision!r}."
        )
    return torch.bfloat16 if precision == "bf16" else torch.float32


def trains_in_bf16(precision: Precision, target: Target) -> bool:
    """On a CPU, `auto` keeps the target in fp32 for exact text, but the draft may train in bf16."""
    if precision in ("fp32", "bf16") or target.device.type != "cpu":
        return target.dtype == torch.bfloat16
    units = torch.cpu.get_capabilities()
    has_units = bool(units.get("avx512_bf16") or units.get("amx_bf16"))
    return has_units and target.shape.hidden_size >= BF16_PAYS_FROM


def locate(name: str, option: str) -> str:
    """A folder's absolute path, or a hub name as it is."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        if not (path / "config.json").is_file():
            raise InputError(f"{name} has no config.json. Give {option} a model's own folder.")
        return str(path.resolve())
    if path.exists() or not HUB_NAME.fullmatch(name):
        raise InputError(f"{name} is not a folder. Give {option} a model folder or a hub name.")
    return name


@contextmanager
def explained(name: str, option: str) -> Iterator[None]:
    """Turn a library's failure to find or read a model into bad input."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise InputError(
            f"Cannot load {name}: {first_line(error)}. Install it, or give {option} other weights."
        ) from error
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot load {name}: {first_line(error)}. "
            f"Give {option} a folder or a hub name with safetensors weights."
        ) from error


def load_config(name: str) -> Any:
    with explained(name, "--target"):
        return read_config(name, locate(name, "--target"))


def revision_of(name: str) -> str | None:
    """The commit of a hub model. A folder has none."""
    with explained(name, "--target"):
        found = None if Path(name).is_dir() else find(name, "config.json")
    return found.parent.name if found else None


def load_shape(name: str) -> TargetShape:
    config = load_config(name)
    with explained(name, "--target"):
        shape = TargetShape.of(name, config)
    auto_class(name, config)  # refuses a model that writes no text
    return shape


def count_weights(name: str) -> int:
    """From the config alone."""
    with explained(name, "--target"):
        return drop_encoders(empty_model(name, load_config(name))).num_parameters()


def count_layer_weights(name: str) -> tuple[int, int]:
    """The weights between the embedding and the head, and those of them that one token uses."""
    config = load_config(name)
    with explained(name, "--target"):
        decoder = decoder_of(empty_model(name, config))
    chosen = experts_per_token(config.get_text_config())
    tables = {each.weight for each in decoder.modules() if isinstance(each, nn.Embedding)}
    total = 0
    used = 0
    for key, weight in decoder.named_parameters():
        if weight in tables:
            continue
        total += weight.numel()
        if chosen and weight.ndim == 3 and "experts" in key:  # [experts, .., ..]
            used += chosen * weight[0].numel()
        else:
            used += weight.numel()
    return total, used


def is_tokenizer_alone(name: str) -> bool:
    """Whether it is a folder with a tokenizer's files, and without a model's config."""
    folder = Path(name).expanduser()
    has_tokenizer = any((folder / each).is_file() for each in TOKENIZER_FILES)
    return bool(name) and has_tokenizer and not (folder / "config.json").exists()


def tokenizer_location(name: str) -> str:
    return str(Path(name).expanduser()) if is_tokenizer_alone(name) else locate(name, "--target")


def read_tokenizer(name: str, location: str) -> Any:
    """Where its config names code of its own, a tokenizer.json stands in for that code."""
    path = find(location, "tokenizer_config.json")
    if path is None or "auto_map" not in read_json(path):
        return AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    has_json = find(location, "tokenizer.json") is not None
    # Kimi's tiktoken file has only the tokens. How text is split into words is in the code.
    if has_json or not find(location, "tiktoken.model"):
        with suppress(ValueError):  # raised unless transformers has a class of its own
            return AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    if not has_json:
        raise InputError(
            f"The tokenizer of {name} is code of its own, which is never run. "
            "Give --target a folder that also holds the same tokenizer as a tokenizer.json."
        )
    return PreTrainedTokenizerFast.from_pretrained(location)


def load_tokenizer(name: str) -> Any:
    location = tokenizer_location(name)
    with explained(name, "--target"):
        tokenizer = read_tokenizer(name, location)
    if not tokenizer("Some text", add_special_tokens=False)["input_ids"]:
        raise InputError(f"{name} has no tokenizer. Add its tokenizer files to the folder.")
    return tokenizer


def load_stop_ids(name: str, tokenizer: Any = None) -> frozenset[int]:
    """Every token that ends an answer, with no weights loaded.

    The config, the generation config and the tokenizer often name different ones. SGLang stops at
    any of them, and transformers' `generate` only at those of the generation config.
    """
    location = tokenizer_location(name)
    with explained(name, "--target"):
        configs = [path for file in CONFIG_FILES if (path := find(location, file))]
        if tokenizer is None and any(find(location, file) for file in TOKENIZER_FILES):
            tokenizer = load_tokenizer(name)
    stop_ids: frozenset[int] = frozenset()
    for path in configs:
        stated = read_json(path)
        for config in (stated, stated.get("text_config") or {}):
            stop_ids |= checked_ids(config.get("eos_token_id"), path)
    if tokenizer is not None:
        stop_ids |= as_token_ids(tokenizer.eos_token_id)
        if (infill := infill_format(tokenizer)) and infill.end:
            stop_ids |= {tokenizer.convert_tokens_to_ids(infill.end)}
    return stop_ids


def checked_ids(stated: Any, path: Path) -> frozenset[int]:
    listed = stated if isinstance(stated, list) else [stated]
    if stated is not None and not all(type(each) is int for each in listed):
        raise InputError(f"eos_token_id in {path} must be a token's number, or a list of them.")
    return as_token_ids(stated)


def load_model(name: str, dtype: torch.dtype | str, for_packing: bool = False) -> Any:
    """On the CPU. With the dtype "auto", unquantized weights are only mapped.

    `for_packing` says that fused fp32 layers will replace the model's own, if its family has them.
    """
    location = locate(name, "--target")
    config = load_config(name)
    with explained(name, "--target"):
        if (stated := float_quantization(location, config)) is not None:
            note(f"The quantized weights of {name} are dequantized. Activations are not quantized.")
            model, report = load_dequantized(location, config, stated, dtype)
        elif for_packing and can_fuse(config):
            model, report = load_for_packing(location, config)
        else:
            model, report = load_as_stored(location, config, dtype)
    encoders = set(model.state_dict()) - set(drop_encoders(model).state_dict())
    if missing := set(report["missing_keys"]) - encoders:
        raise InputError(
            f"{name} lacks the weight {min(missing)}, which would be left random. "
            "Give --target a whole causal language model."
        )
    if scales := [key for key in report["unexpected_keys"] if "weight_scale" in key]:
        raise InputError(
            f"{name} holds {min(scales)}, but its config.json does not say how it is quantized. "
            "Restore its quantization_config."
        )
    return model


def load_target(
    name: str, precision: Precision = "auto", sharded: bool = False, generic: bool = False
) -> Target:
    if sharded and ranks.count() == 1:
        raise InputError("--shard-target needs several processes. Start with `accelerate launch`.")
    name = locate(name, "--target")
    device = default_device()
    dtype = pick_dtype(precision, device)
    for_packing = device.type == "cpu" and dtype == torch.float32 and not (sharded or generic)
    load_shape(name)  # refuses what it can before any weight is read
    model = load_model(name, dtype, for_packing)
    if limit := short_context(model.config):
        note(
            f"Warning: {name} changes its LongRoPE factors past {limit:,} tokens, so a prompt and "
            "its answer stop at that length. To go on, copy long_factor over short_factor in its "
            "config.json."
        )
    target = Target(model, name, device, sharded, generic)
    target.stop_ids = load_stop_ids(name)
    return target
