"""Make a target of a model that its owner goes on using.

`Target` takes a model over: it swaps the attention function, freezes the parameters, and replaces
layers with fused or packed ones. So it is given a twin, which has modules and a config of its own
around the model's tensors.
"""

import copy
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn
from transformers import Cache

from blockdraft.errors import InputError
from blockdraft.target.adapter import Target
from blockdraft.target.identity import Identity
from blockdraft.target.text_model import drop_encoders


class SharedLinear(nn.Linear):
    """Packing copies a layer's weights, and leaves subclasses of `nn.Linear` alone."""


def name_of(model: Any) -> str:
    return model.name_or_path or type(model).__name__


def comes_from(package: str, thing: Any) -> bool:
    return getattr(thing, "__module__", "").startswith(f"{package}.")


def check_model(model: Any) -> None:
    """Refuse a model that its twin could not run, or would not answer like."""
    weights = list(model.parameters())
    if getattr(model, "is_quantized", False) or any(type(w) is not nn.Parameter for w in weights):
        raise InputError("with_draft takes no quantized or sharded model. Load its plain weights.")
    devices = {weight.device for weight in weights}
    if len(devices) > 1 or model.device.type not in ("cpu", "cuda"):
        found = ", ".join(sorted(map(str, devices)))
        raise InputError(
            f"with_draft needs the model on the CPU or on one CUDA GPU, not on {found}. "
            "Change its device_map."
        )
    if model.dtype not in (torch.float32, torch.bfloat16):
        raise InputError(
            f"with_draft takes no model in {model.dtype}. "
            "Load it with dtype=torch.bfloat16 or dtype=torch.float32."
        )
    if torch.is_autocast_enabled(model.device.type):
        raise InputError("with_draft does not run under torch.autocast. Call generate outside it.")
    if model.training:
        raise InputError("with_draft takes no model in training mode. Call model.eval().")
    for name, module in model.named_modules():
        if comes_from("peft", type(module)):
            raise InputError("with_draft takes no PEFT adapter. Call merge_and_unload() first.")
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if not all(comes_from("transformers", hook) for hook in hooks):
            raise InputError(
                f"with_draft cannot run the forward hook on {name or 'the model'}. Remove it."
            )


def fingerprint(model: Any, copy_weights: bool) -> Hashable:
    """It changes when a target that was borrowed earlier no longer has the model's weights."""
    places = tuple((w.device, w.dtype, w.data_ptr()) for w in model.parameters())
    if not copy_weights:  # a change in place reaches the twin by itself
        return places
    return places, Identity.of(name_of(model), model).digest


def twin_of(model: Any) -> Any:
    """A deep copy in which no tensor is copied."""
    copied: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weight in model.parameters():
        copied[id(weight)] = nn.Parameter(weight.detach(), requires_grad=False)
    for value in vars(model).values():
        if isinstance(value, Cache):  # a static KV cache, which `generate` keeps on the model
            copied[id(value)] = None
    return copy.deepcopy(model, copied)


def borrowed_target(model: Any, copy_weights: bool) -> Target:
    """With `copy_weights` its layers are fused and packed, which takes memory of their own."""
    twin = drop_encoders(twin_of(model))  # as in loading, so that its digest is the same
    if not copy_weights:
        for module in twin.modules():
            if type(module) is nn.Linear:
                module.__class__ = SharedLinear
    return Target(twin, name_of(model), generic=not copy_weights)
