"""What can be learned of a target from its files, without holding its layers in memory."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from transformers.utils import logging

from blockdraft.errors import InputError
from blockdraft.target.adapter import layers_of
from blockdraft.target.deferred import Deferred, deferred, deferred_tensors
from blockdraft.target.identity import Identity
from blockdraft.target.loading import explained, load_config, locate
from blockdraft.target.text_model import auto_class, decoder_of, drop_encoders
from blockdraft.target.weights import (
    float_quantization,
    from_tensors,
    holders,
    read_tensors,
    stated_block,
)

MOST_COMPUTED_WEIGHTS = 8 * 10**9  # in the layers that `first_layers` reads
WORKING_BYTES = 16  # for each weight of a layer, while it is dequantized and stacked


class Enough(Exception):
    """Ends a forward pass before its next layer."""


def known_config(name: str) -> Any | None:
    """None if transformers has no class for the model."""
    try:
        config = load_config(name)
        auto_class(name, config)
    except InputError:
        return None
    return config


def stored_tensors(name: str, config: Any) -> dict[str, Tensor]:
    """All are deferred, and FP8 and NVFP4 weights read as bf16."""
    location = locate(name, "--target")
    with explained(name, "--target"):
        tensors = read_tensors(location)
        stated = float_quantization(location, config)
    if stated is None:
        return {key: deferred(each) for key, each in tensors.items()}
    return deferred_tensors(tensors, stated_block(stated))


def is_unread(key: str, tensor: Tensor) -> bool:
    """Whether it belongs to a kind of quantization that we do not undo."""
    is_narrow = tensor.element_size() == 1 and tensor.dtype != torch.bool
    return is_narrow or "pre_quant_scale" in key or "zero_point" in key


def stored_model(name: str) -> Any | None:
    """transformers' model with deferred weights. None if it has no class that takes these weights,
    or if they are quantized in a way that only its kernels read."""
    location = locate(name, "--target")
    config = known_config(name)
    if config is None or (holders(config) and float_quantization(location, config) is None):
        return None
    tensors = stored_tensors(name, config)
    if any(is_unread(key, each) for key, each in tensors.items()):
        return None
    for holder, key in holders(config):
        vars(holder).pop(key, None)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list the tensors that the text model does not use
    try:
        model, report = from_tensors(location, config, tensors, "auto")
    except (ValueError, RuntimeError):  # its class expects another layout
        return None
    finally:
        logging.set_verbosity(verbosity)
    lacks_weights = set(report["missing_keys"]) & set(drop_encoders(model).state_dict())
    return None if lacks_weights else model


def stored_identity(name: str, tensors: dict[str, Tensor], embedding: Tensor) -> Identity:
    """The one that loading the target gives. If nothing can load it, that of all its tensors."""
    # torch cannot index every 8-bit float.
    sampled = [t for t in tensors.values() if t.element_size() > 1 or not t.is_floating_point()]
    model = stored_model(name) or SimpleNamespace(
        parameters=lambda: (each for each in sampled if each.numel()),
        get_input_embeddings=lambda: SimpleNamespace(weight=embedding),
    )
    return Identity.of(locate(name, "--target"), model)


@torch.no_grad()
def first_layers(name: str, ids: list[int], count: int) -> list[Tensor]:
    """The outputs of up to `count` layers for a few tokens, each [tokens, hidden].

    transformers computes them on the CPU, one layer at a time. There are fewer if that would read
    too many weights, and none if it cannot run the model.
    """
    model = stored_model(name)
    if model is None:
        return []
    text = model.config.get_text_config()
    outputs: list[Tensor] = []
    read_weights = 0

    def before(layer: nn.Module, _: Any) -> None:
        nonlocal read_weights
        weights = sum(weight.numel() for weight in layer.parameters())
        read_weights += weights
        fits = WORKING_BYTES * weights < psutil.virtual_memory().available
        if len(outputs) == count or read_weights > MOST_COMPUTED_WEIGHTS or not fits:
            raise Enough
        for module in layer.modules():
            for key, weight in list(module.named_parameters(recurse=False)):
                if isinstance(weight, Deferred):
                    setattr(module, key, nn.Parameter(weight.whole(), requires_grad=False))

    def after(layer: nn.Module, _: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        if states.shape != (1, len(ids), text.hidden_size):  # it passes on several streams
            raise Enough
        outputs.append(states[0].to(torch.float32, copy=True))
        for module in layer.modules():
            for key, _ in list(module.named_parameters(recurse=False)):
                setattr(module, key, None)

    # A model may need a GPU or another package. The caller says which layers go unchecked.
    with suppress(Enough, ValueError, TypeError, AttributeError, RuntimeError, ImportError):
        decoder = decoder_of(model)
        for layer in layers_of(decoder, text.num_hidden_layers, name):
            layer.register_forward_pre_hook(before)
            layer.register_forward_hook(after)
        decoder(input_ids=torch.tensor([ids]), use_cache=False)
    return outputs
