"""A target's embedding, head and final norm, found by their names among its stored tensors.

It needs no class for the model. The check against a server shows whether they are the right ones.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from blockdraft.errors import InputError

EMBEDDINGS = (
    *("embed_tokens", "tok_embeddings", "word_embeddings", "wte"),
    *("embed_in", "embeddings", "embedding", "embed"),
)
HEADS = ("lm_head", "embed_out", "output_layer", "output", "head", "unembed")
NORMS = (
    *("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm"),
    "embedding_norm",
)


@dataclass(frozen=True)
class FinalNorm:
    weight: Tensor  # in fp32, like the bias
    bias: Tensor
    eps: float
    is_centred: bool = False

    def __call__(self, states: Tensor) -> Tensor:
        """[.., hidden] -> the same in fp32"""
        states = states.float()
        if self.is_centred:
            states = states - states.mean(dim=-1, keepdim=True)
        scale = (states.square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()
        return states * scale * self.weight + self.bias

    def kinds(self) -> list["FinalNorm"]:
        """What these weights may mean: RMSNorm, Gemma's with its offset of one, or LayerNorm."""
        return [self, replace(self, weight=1 + self.weight), replace(self, is_centred=True)]


def find_module(tensors: Mapping[str, Tensor], names: tuple[str, ...]) -> str | None:
    """Of the text model itself. Layers have numbered names, as have most MTP heads."""
    modules = {key.rpartition(".")[0] for key in tensors}
    found = [
        module
        for module in modules
        if module.rpartition(".")[2] in names
        and not any(part.isdigit() or is_foreign(part) for part in module.split("."))
    ]
    return min(found, key=lambda m: (names.index(m.rpartition(".")[2]), len(m), m), default=None)


def is_foreign(part: str) -> bool:
    return any(word in part for word in ("vis", "audio", "mtp", "talker"))


def table(tensors: Mapping[str, Tensor], module: str, shape: tuple[int, int], name: str) -> Tensor:
    weight = tensors.get(f"{module}.weight")
    if weight is None or not weight.is_floating_point() or weight.element_size() < 2:
        raise InputError(
            f"{module} of {name} is quantized in a way that is not read. "
            "Give --target a checkpoint with a plain embedding and head."
        )
    if weight.shape != shape:
        raise InputError(
            f"{module} of {name} has the shape {list(weight.shape)}, and its config.json says "
            f"{list(shape)}. Restore one of them."
        )
    return weight


@dataclass(frozen=True)
class Tables:
    """As they are stored."""

    embedding: Tensor
    head: Tensor  # the same object if they are tied
    head_bias: Tensor | None
    norm_weight: Tensor
    norm_bias: Tensor

    @classmethod
    def find(
        cls, name: str, tensors: Mapping[str, Tensor], shape: tuple[int, int], may_be_tied: bool
    ) -> "Tables":
        """`shape` is the vocabulary's size and the hidden size."""
        source = find_module(tensors, EMBEDDINGS)
        head = find_module(tensors, HEADS)
        if source is None or (head is None and not may_be_tied):
            missing = EMBEDDINGS[0] if source is None else HEADS[0]
            raise InputError(
                f"{name} has no {missing}.weight, nor such a tensor under another usual name. "
                "Give --target a whole causal language model."
            )
        embedding = table(tensors, source, shape, name)
        parent = source.rpartition(".")[0]
        beside = {key: each for key, each in tensors.items() if key.startswith(parent)}
        norm = find_module(beside, NORMS) or find_module(tensors, NORMS)
        return cls(
            embedding,
            table(tensors, head, shape, name) if head else embedding,
            tensors.get(f"{head}.bias"),
            tensors.get(f"{norm}.weight", torch.ones(shape[1])),  # some norms have no weights
            tensors.get(f"{norm}.bias", torch.zeros(shape[1])),
        )
