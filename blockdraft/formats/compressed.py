"""A draft with FP8 or NVFP4 weights, in the compressed-tensors format."""

import re
from typing import Any, NamedTuple

from torch import Tensor, nn

from blockdraft.config import Storage
from blockdraft.draft.heads import Markov
from blockdraft.draft.network import Draft
from blockdraft.draft.roles import LAYER_PROJECTIONS
from blockdraft.errors import InputError
from blockdraft.formats import dflash
from blockdraft.quant.storage import fits_nvfp4, pack_fp8, pack_nvfp4, shared_scale

FORMATS = {"fp8": "float-quantized", "nvfp4": "nvfp4-pack-quantized"}
DSPARK_HEADS = ("markov_head.", "confidence_head.")
LAYOUTS: dict[Storage, dict[str, Any]] = {
    "fp8": {"num_bits": 8, "strategy": "channel"},
    "nvfp4": {
        "num_bits": 4,
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": "torch.float8_e4m3fn",
    },
}


class CompressedDraft(NamedTuple):
    tensors: dict[str, Tensor]  # all of the checkpoint's, quantized or not
    stated: dict[str, Any]  # the config's `quantization_config`
    layers: int  # how many are quantized
    packed: int  # bytes of the quantized weights, with their scales
    in_bf16: int  # bytes of the same weights unquantized


def fused_name(name: str) -> str:
    """Engines join q, k and v into one matrix, and gate and up into another."""
    name = re.sub(r"\b[qkv]_proj$", "qkv_proj", name)
    return re.sub(r"\b(gate|up)_proj$", "gate_up_proj", name)


def pack(weights: dict[str, Tensor], storage: Storage) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, weight in weights.items():
        if storage == "fp8":
            parts = pack_fp8(weight)
        else:
            # An engine has one global scale for the matrices that it fuses.
            fused = [weights[other] for other in weights if fused_name(other) == fused_name(name)]
            parts = pack_nvfp4(weight, shared_scale(fused))
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return tensors


def quantization_config(storage: Storage, unquantized: list[str]) -> dict[str, Any]:
    """Unquantized layers are matched by the end of their names, as engines renumber layers."""
    weights = {"type": "float", "symmetric": True, "dynamic": False, **LAYOUTS[storage]}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    # A Markov head's gate_proj keeps its whole name, as the MLPs have one too.
    kinds = sorted(
        {
            name if name.startswith(DSPARK_HEADS) else name.rpartition(".")[2]
            for name in (*unquantized, "lm_head")
        }
    )
    return {
        "quant_method": "compressed-tensors",
        "format": FORMATS[storage],
        "quantization_status": "compressed",
        "config_groups": {"group_0": group | {"format": FORMATS[storage]}},
        "ignore": [rf"re:(.*\.)?{kind}$" for kind in kinds],
    }


def quantize(draft: Draft, storage: Storage) -> CompressedDraft:
    """`fc` stays in bf16, since its columns differ in magnitude as much as the features do."""
    layers = draft.modules_with(*LAYER_PROJECTIONS)
    weights: dict[str, Tensor] = {name: layer.weight.data for name, layer in layers.items()}
    if storage == "nvfp4":
        weights = {name: weight for name, weight in weights.items() if fits_nvfp4(weight)}
    if not weights:
        raise InputError("No layer of the draft has a multiple of 16 inputs. Use --format fp8.")
    packed = pack(weights, storage)
    tensors = dflash.stored_tensors(draft.bfloat16())
    in_bf16 = sum(tensors.pop(f"{name}.weight").nbytes for name in weights)
    linear = [name for name, module in draft.named_modules() if isinstance(module, nn.Linear)]
    unquantized = [name for name in linear if name not in weights]
    if isinstance(draft.head, Markov):  # a table here, and a linear layer in the engines
        unquantized.append("markov_head.markov_w2")
    stated = quantization_config(storage, unquantized)
    size = sum(tensor.nbytes for tensor in packed.values())
    return CompressedDraft(tensors | packed, stated, len(weights), size, in_bf16)
