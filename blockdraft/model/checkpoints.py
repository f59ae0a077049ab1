"""A checkpoint's tensors, and targets that were published in FP8 or NVFP4.

transformers does not read ModelOpt's checkpoints, and needs other packages or a GPU for the rest.
The layouts differ in little but names, so one reader widens them all.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import cached_file

from blockdraft.files import read_json
from blockdraft.quant.storage import dequantized

WEIGHTS = "model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"


def find(location: str, file: str) -> Path | None:
    found = cached_file(location, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def read_tensors(location: str) -> dict[str, Tensor]:
    index, tensors = find(location, f"{WEIGHTS}.index.json"), dict[str, Tensor]()
    for file in set(read_json(index)["weight_map"].values()) if index else [WEIGHTS]:
        if (path := find(location, file)) is None:
            raise FileNotFoundError(f"it has no {file}")
        tensors |= load_file(path)
    return tensors


def stated_weights(config: Any) -> list[dict[str, Any]]:
    """How each group of a compressed-tensors config stores its weights."""
    groups = getattr(config, "quantization_config", {}).get("config_groups") or {}
    return [group["weights"] for group in groups.values() if group.get("weights")]


def is_quantized(location: str, config: Any) -> bool:
    """In a float format. Any other method is transformers' to load or refuse."""
    stated = getattr(config, "quantization_config", None)
    if not stated:
        return find(location, MODELOPT_CONFIG) is not None
    if stated.get("quant_method") != "compressed-tensors":
        return stated.get("quant_method", "modelopt") in ("fp8", "modelopt")
    kinds = {(weights.get("type"), weights.get("num_bits")) for weights in stated_weights(config)}
    is_float = bool(kinds) and kinds <= {("float", 8), ("float", 4)}
    return is_float and not stated.get("transform_config")


def load_dequantized(location: str, config: Any, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """The model with ordinary weights, and transformers' report on the loading."""
    config.quantization_config = getattr(config, "quantization_config", None) or {}
    blocks = [weights.get("block_structure") for weights in stated_weights(config)]
    block = next(filter(None, blocks), config.quantization_config.get("weight_block_size"))
    del config.quantization_config
    # Through bf16 whatever the dtype, so that the target has one identity in every precision.
    tensors = dequantized(read_tensors(location), torch.bfloat16, block)
    if unread := [name for name in tensors if "pre_quant_scale" in name or "zero_point" in name]:
        raise ValueError(f"{unread[0]} belongs to a kind of quantization that is not supported")
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config)
    model, report = type(empty).from_pretrained(
        None, config=empty.config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    if find(location, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(location)
    return model, report
