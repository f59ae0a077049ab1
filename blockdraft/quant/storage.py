"""Quantized weights as checkpoints store them.

We write compressed-tensors' layout, with scales that are powers of two wherever the format leaves a
choice. The weights are then exact in bf16, and a matrix rounds alike under its own tensor scale and
under one that it shares, so training can know the stored values without knowing the group.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from blockdraft.quant.arithmetic import NVFP4_BLOCK, mxfp8, nvfp4, nvfp4_scale, power_above

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_SIGN_BIT = 0b1000
SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")
ACTIVATION_SCALES = ("input_scale", "input_global_scale", "output_scale", "k_scale", "v_scale")
QUANTIZED_PARTS = ("weight_packed", *SCALES, *ACTIVATION_SCALES)


def shared_scale(weights: Sequence[Tensor]) -> Tensor:
    """One NVFP4 tensor scale for all these weights."""
    largest = torch.stack([weight.abs().amax() for weight in weights]).amax()
    return power_above(nvfp4_scale(largest))


def fits_nvfp4(weight: Tensor) -> bool:
    return weight.shape[1] % NVFP4_BLOCK == 0


def as_stored(weight: Tensor) -> Tensor:
    """The values that an NVFP4 export would hold."""
    return nvfp4(weight, scale=shared_scale([weight])).values().to(weight.dtype)


def pack_fp8(weight: Tensor) -> dict[str, Tensor]:
    """One scale for each row."""
    rows = mxfp8(weight, size=weight.shape[1])
    assert rows.block_scales is not None
    elements = rows.elements().flatten(1).to(torch.float8_e4m3fn)
    return {"weight": elements, "weight_scale": rows.block_scales[..., 0].clamp(min=2.0**-126)}


def pack_nvfp4(weight: Tensor, scale: Tensor) -> dict[str, Tensor]:
    blocks = nvfp4(weight, scale=scale)
    assert blocks.block_scales is not None
    elements = blocks.elements().flatten(1)
    codes = torch.searchsorted(elements.new_tensor(E2M1_MAGNITUDES), elements.abs())
    codes = torch.where(elements.signbit(), codes | E2M1_SIGN_BIT, codes).to(torch.uint8)
    return {
        "weight_packed": codes[:, 0::2] | (codes[:, 1::2] << 4),
        "weight_scale": blocks.block_scales[..., 0].to(torch.float8_e4m3fn),
        "weight_global_scale": scale.reciprocal().reshape(1),
    }


def e2m1_values(packed: Tensor) -> Tensor:
    """Each byte holds two values, the first in its low bits."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES)
    codes = torch.stack([packed & 0b1111, packed >> 4], dim=-1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def expanded(scales: Tensor, shape: torch.Size, block: Sequence[int] | None) -> Tensor:
    """Repeat the scales of a tensor, its rows or its blocks until they broadcast to `shape`."""
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    for axis, size in enumerate(shape):
        count = scales.shape[axis]
        if count not in (1, size):
            repeats = block[axis] if block and size % block[axis] else size // count
            scales = scales.repeat_interleave(repeats, dim=axis).narrow(axis, 0, size)
    return scales


def unpack(parts: Mapping[str, Tensor], block: Sequence[int] | None) -> Tensor:
    """One weight in fp32, from its tensors in compressed-tensors', ModelOpt's or DeepSeek's layout.

    `block` is the shape that one scale covers, for blocks that may overhang the weight.
    """
    stored = parts["weight_packed"] if "weight_packed" in parts else parts["weight"]
    scales = parts["weight_scale_inv"] if "weight_scale_inv" in parts else parts["weight_scale"]
    is_exponent = scales.dtype == torch.uint8  # as in the MX formats
    scales = (scales.float() - 127).exp2() if is_exponent else scales.float()
    if stored.dtype == torch.uint8:
        stored = e2m1_values(stored)
        block = None
        if "weight_scale_2" in parts:
            scales = scales * parts["weight_scale_2"]
        elif not is_exponent:
            scales = scales / parts["weight_global_scale"]
    elif not stored.is_floating_point() or stored.ndim != 2:
        raise ValueError(f"it is {stored.dtype} of shape {list(stored.shape)}")
    return stored.float() * expanded(scales, stored.shape, block)


def by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Each module's tensors, under its name with the closing dot, and then under their own."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        part = name.rpartition(".")[2]
        modules.setdefault(name.removesuffix(part), {})[part] = tensor
    return modules


def dequantized(
    tensors: Mapping[str, Tensor], dtype: torch.dtype, block: Sequence[int] | None = None
) -> dict[str, Tensor]:
    """A checkpoint with ordinary weights in place of its FP8 and NVFP4 ones."""
    dense: dict[str, Tensor] = {}
    for prefix, parts in by_module(tensors).items():
        if any(name in parts for name in SCALES):
            try:
                parts["weight"] = unpack(parts, block).to(dtype)
            except (KeyError, ValueError, RuntimeError) as error:
                raise ValueError(f"{prefix}weight is not whole FP8 or NVFP4 ({error})") from error
        elif any(part.dtype == torch.float8_e4m3fn for part in parts.values()):
            raise ValueError(
                f"{prefix.rstrip('.')} lacks its scales, or holds experts in one tensor"
            )
        dense |= {
            prefix + name: part for name, part in parts.items() if name not in QUANTIZED_PARTS
        }
    return dense
