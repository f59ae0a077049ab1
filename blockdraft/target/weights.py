"""A checkpoint's tensors: kept in 16 bits until they are packed, or dequantized from FP8 or NVFP4.

transformers does not read ModelOpt's checkpoints, and needs other packages or a GPU for the rest.
The layouts differ in little but names, so one reader dequantizes them all.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization
from transformers import GenerationConfig
from transformers.utils import cached_file

from blockdraft.errors import InputError
from blockdraft.files import read_json
from blockdraft.quant.storage import dequantized
from blockdraft.target.text_model import auto_class, decoder_of, empty_model, renamed_tensors

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"


def find(location: str, file: str) -> Path | None:
    found = cached_file(location, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def indexed_files(index: Path) -> set[str]:
    """Judged by their names, since in the hub's cache every file is a link out of its folder."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise InputError(f"{index} is damaged at 'weight_map'. Restore the file.")
    files = set(weight_map.values())
    for file in sorted(files):
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise InputError(
                f"{index} names a file outside its folder: {file!r:.200}. Move the weights in."
            )
    return files


def read_tensors(location: str, mapped: bool = True) -> dict[str, Tensor]:
    """Mapped tensors hold their whole file in memory. Others can be freed one by one."""
    index = find(location, INDEX)
    files = indexed_files(index) if index else {WEIGHTS}
    tensors: dict[str, Tensor] = {}
    for file in files:
        if (path := find(location, file)) is None:
            raise FileNotFoundError(f"it has no {file}")
        tensors |= load_file(path, backend="mmap" if mapped else "pread")
    return tensors


def holders(config: Any) -> list[tuple[Any, str]]:
    """Where a config states its quantization: at the top or in its text model, by either name."""
    return [
        (holder, key)
        for holder in (config, config.get_text_config())
        for key in ("quantization_config", "compression_config")
        if getattr(holder, key, None)
    ]


def stated_weights(stated: dict[str, Any]) -> list[dict[str, Any]]:
    """How each group of a compressed-tensors config stores its weights, unless by a preset."""
    groups = (stated.get("config_groups") or {}).values()
    return [each["weights"] for each in groups if isinstance(each, dict) and each.get("weights")]


def stated_block(stated: dict[str, Any]) -> list[int] | None:
    """The rows and columns of FP8 weights that share a scale, if a quantization config says."""
    blocks = [weights.get("block_structure") for weights in stated_weights(stated)]
    return next((block for block in blocks if block), stated.get("weight_block_size"))


def float_quantization(location: str, config: Any) -> dict[str, Any] | None:
    """What the config states, for FP8 or NVFP4. Other methods are left to transformers."""
    stated = next((getattr(holder, key) for holder, key in holders(config)), None)
    if stated is None:  # ModelOpt may state it in a file of its own
        return {} if find(location, MODELOPT_CONFIG) else None
    is_compressed_tensors = "config_groups" in stated and stated.get("quant_method") != "modelopt"
    if not is_compressed_tensors:
        method = stated.get("quant_method", "modelopt")
        return stated if method in ("fp8", "modelopt") else None
    kinds = {(weights.get("type"), weights.get("num_bits")) for weights in stated_weights(stated)}
    is_float = bool(kinds) and kinds <= {("float", 8), ("float", 4)}
    return stated if is_float and not stated.get("transform_config") else None


def load_as_stored(location: str, config: Any, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """The model as transformers reads it, and its report on the loading."""
    methods = [getattr(holder, key) for holder, key in holders(config)]
    mxfp4 = [stated for stated in methods if stated.get("quant_method") == "mxfp4"]
    for stated in mxfp4:  # or transformers may fetch kernels from the hub, and run them
        stated["dequantize"] = True
    model, report = auto_class(location, config).from_pretrained(
        location,
        config=config,
        key_mapping=renamed_tensors(config),
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if mxfp4 and dtype == torch.float32:  # transformers 5.17 leaves the experts in bf16
        model.float()
    return model, report


def load_dequantized(
    location: str, config: Any, stated: dict[str, Any], dtype: torch.dtype | str
) -> tuple[Any, Any]:
    """The model with ordinary weights, and transformers' report on the loading."""
    block = stated_block(stated)
    for holder, key in holders(config):
        vars(holder).pop(key, None)
    # Through bf16 whatever the dtype, so that the target has one identity in every precision.
    tensors = dequantized(read_tensors(location), torch.bfloat16, block)
    if unread := [name for name in tensors if "pre_quant_scale" in name or "zero_point" in name]:
        raise ValueError(f"{unread[0]} belongs to a kind of quantization that is not supported")
    return from_tensors(location, config, tensors, dtype)


class InFp32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def load_for_packing(location: str, config: Any) -> tuple[Any, Any]:
    """A model that computes in fp32, but whose layers' matrices stay as they are stored.

    Each is converted whenever it is read, so that there is never an fp32 copy of them all.
    """
    tensors = read_tensors(location, mapped=False)
    dtypes = {tensor.dtype for tensor in tensors.values()}
    stored = dtypes.pop() if len(dtypes) == 1 else torch.float32
    model, report = from_tensors(location, config, tensors, stored)

    narrow = [each for each in decoder_of(model).modules() if isinstance(each, nn.Linear)]
    narrow_weights = {layer.weight for layer in narrow}
    for weight in model.parameters():
        if weight not in narrow_weights:
            weight.data = weight.data.float()
    for layer in narrow:
        register_parametrization(layer, "weight", InFp32(), unsafe=True)
    return model, report


def from_tensors(
    location: str, config: Any, tensors: dict[str, Tensor], dtype: torch.dtype | str
) -> tuple[Any, Any]:
    empty = empty_model(location, config)
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = type(empty).from_pretrained(
        None,
        config=empty.config,
        state_dict=tensors,
        key_mapping=renamed_tensors(config),
        **options,
    )
    if report["mismatched_keys"]:
        raise ValueError(f"{min(report['mismatched_keys'])[0]} has another shape than its config's")
    if find(location, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(location)
    return model, report
