"""The flat checkpoint of DFlash, DFlash2 and DSpark, as the engines read it.

Its `block_size` counts a pass's input slots, the anchor's included, under both slot conventions.
"""

from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

from blockdraft.draft.config import ConvolutionConfig, DraftConfig, MarkovConfig, SelectorConfig
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.files import atomic, has_keys, read_json, write_json
from blockdraft.formats import dspark, mask_file
from blockdraft.formats.tables import table_keys
from blockdraft.formats.variants import read_rope
from blockdraft.target.chat import Chat
from blockdraft.target.identity import Identity
from blockdraft.target.weights import WEIGHTS

VERSION = 1
SHORTLIST = "shortlist.json"  # ours alone, and optional
CLASS_NAMES = {  # by architecture
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": dspark.CLASS_NAME,
}
SECTIONS = ("dflash_config", "dspark_config")  # whose keys go before those at the top
DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
# Ours alone: a part of the embedding's scale that the engine applies without being told.
IMPLIED_SCALE = "implied_embedding_scale"
OWN_MASK = "has_mask_embedding"  # ours alone, as engines look for the file


def read_key(stored: dict[str, Any], key: str, *types: type) -> Any:
    """A stored value of one of these types. A key that may be null may also be absent.

    The TypeError names only the key, as the caller knows the file.
    """
    value = stored.get(key) if isinstance(stored, dict) else None
    if not isinstance(value, types) or (isinstance(value, int) and value.bit_length() > 64):
        raise TypeError(repr(key))
    return value


@dataclass(frozen=True)
class Origin:
    """What a draft of ours remembers: its target, and how its prompts were built."""

    target: Identity
    chat_template: str | None = None
    template_kwargs: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Origin":
        target = read_key(stored, "target", dict)
        identity = Identity(
            name=read_key(target, "name", str),
            digest=read_key(target, "digest", str, NoneType) or "",
            embedding_sample=read_key(target, "embedding_sample", list, NoneType) or [],
        )
        if any(type(value) not in (int, float) for value in identity.embedding_sample):
            raise TypeError("'embedding_sample'")
        return cls(
            target=identity,
            chat_template=read_key(stored, "chat_template", str, NoneType),
            template_kwargs=read_key(stored, "template_kwargs", dict, NoneType),
        )

    def complete(self, chat: Chat) -> Chat:
        """Fill in the template and the variables that the user left open."""
        variables = self.template_kwargs if chat.variables is None else chat.variables
        return Chat(chat.tokenizer, chat.template or self.chat_template, variables)

    def to_json(self) -> dict[str, Any]:
        return {
            "target": {
                "name": self.target.name,
                "digest": self.target.digest,
                "embedding_sample": self.target.embedding_sample,
            },
            "chat_template": self.chat_template,
            "template_kwargs": self.template_kwargs,
        }


def architecture_keys(config: DraftConfig) -> dict[str, Any]:
    """What an architecture adds to DFlash's config."""
    keys: dict[str, Any] = {}
    if config.convolution:
        keys["conv_kernel_size"] = config.convolution.kernel_size
        keys["conv_group_size"] = config.convolution.group_size
    if isinstance(config.head, SelectorConfig):
        keys["selector_rank"] = config.head.rank
        keys["selector_top_k"] = config.head.top_k
    if isinstance(config.head, MarkovConfig):
        keys |= dspark.head_to_json(config.head)
        keys["sample_from_anchor"] = config.sample_from_anchor
    return keys


def config_to_json(config: DraftConfig) -> dict[str, Any]:
    """Every key is written out, since the readers' defaults differ."""
    window = next((window for window in config.windows if window), None)
    rope = config.rope_parameters
    block = {
        "block_size": config.block_size,
        "mask_token_id": config.mask_token_id,
        "target_layer_ids": list(config.target_layer_ids),
    }
    stored = {
        "architectures": [CLASS_NAMES[config.architecture]],
        "model_type": "qwen3",
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "num_hidden_layers": len(config.windows),
        "num_target_layers": config.num_target_layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "intermediate_size": config.mlp_size,
        "hidden_act": "silu",
        "attention_bias": config.attention_bias,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": False,
        "layer_types": ["sliding_attention" if w else "full_attention" for w in config.windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        **({} if config.is_causal is None else {"is_causal": config.is_causal}),
        "max_position_embeddings": config.context_limit,
        "rope_parameters": rope,
        # Readers from before transformers 5 know only these two.
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "dflash_config": {
            **block,
            "input_embedding_scale": config.input_embedding_scale,
            "output_multiplier": config.output_multiplier,
            "final_logit_softcapping": config.softcap,
        },
        **table_keys(config),
    }
    if config.own_mask:
        stored[OWN_MASK] = True
    if config.architecture == "dspark":  # whose keys engines look for at the top
        return stored | block | architecture_keys(config)
    stored["dflash_config"] |= architecture_keys(config)
    return stored


def architecture_of(stored: dict[str, Any], where: object) -> str:
    name = (stored.get("architectures") or [None])[0]
    # DeepSeek-V4's draft, which is another network, has one of DSpark's names too.
    if name in dspark.OTHER_CLASS_NAMES and stored.get("model_type", "qwen3") == "qwen3":
        return "dspark"
    for architecture, class_name in CLASS_NAMES.items():
        if name == class_name:
            return architecture
    raise InputError(
        f"{where} describes {name}. Name a DFlash or DSpark checkpoint with Qwen3's layers."
    )


def merged_keys(stored: dict[str, Any], where: object) -> dict[str, Any]:
    """Each key under one name. Engines prefer different spellings, so those must agree."""
    keys = dict(stored)
    for section in SECTIONS:
        keys |= stored.get(section) or {}
    others = [(alias, key, keys.get(alias)) for alias, key in dspark.ALIASES.items()]
    for alias in ("aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids"):
        if keys.get(alias):
            others.append((alias, "target_layer_ids", [layer - 1 for layer in keys[alias]]))
    if (bonus := keys.get("dspark_bonus_anchor")) is not None:
        others.append(("dspark_bonus_anchor", "sample_from_anchor", not bonus))
    at_top = stored.get("sample_from_anchor")
    others.append(("the one at the top", "sample_from_anchor", at_top))
    for alias, key, value in others:
        if keys.get(key) is None and value is not None:
            keys[key] = value
        elif value not in (None, keys.get(key)):
            raise InputError(f"In {where}, {key} contradicts {alias}. Remove the wrong one.")
    return keys


def config_from_json(stored: dict[str, Any], where: object) -> DraftConfig:
    architecture = architecture_of(stored, where)
    keys = merged_keys(stored, where)
    if keys.get("sample_from_anchor") and architecture != "dspark":
        raise InputError(
            f"{where} sets sample_from_anchor, so its anchor slot predicts. "
            "Use a DSpark draft, or one whose guesses start one slot after the anchor."
        )

    def required(key: str) -> Any:
        if keys.get(key) is None:
            raise InputError(
                f"{where} has no {key}. Add the value that the draft was trained with."
            )
        return keys[key]

    rope = read_rope(stored, where)
    qwen = Qwen3Config(**{key: value for key, value in stored.items() if "rope" not in key})
    is_causal = stored.get("is_causal")
    if is_causal is None:
        is_causal = keys.get("causal")
    convolution = None
    head: SelectorConfig | MarkovConfig | None = None
    sample_from_anchor = False
    if architecture == "dflash2":
        convolution = ConvolutionConfig(required("conv_kernel_size"), required("conv_group_size"))
        head = SelectorConfig(required("selector_rank"), required("selector_top_k"))
    if architecture == "dspark":
        head = dspark.head_from_json(keys, where)
        required("block_size")  # the engines' defaults differ
        if "aux_hidden_state_layer_ids" in keys:  # so they do here, and nowhere else
            required("sample_from_anchor")
        sample_from_anchor = read_key(keys, "sample_from_anchor", bool, NoneType) is not False
    rows = keys.get("draft_vocab_size")
    return DraftConfig(
        hidden_size=qwen.hidden_size,
        vocab_size=qwen.vocab_size,
        num_target_layers=keys.get("num_target_layers"),
        target_layer_ids=tuple(required("target_layer_ids")),
        block_size=keys.get("block_size", 16),
        mask_token_id=required("mask_token_id"),
        heads=qwen.num_attention_heads,
        kv_heads=qwen.num_key_value_heads,
        head_dim=qwen.head_dim,
        mlp_size=qwen.intermediate_size,
        windows=tuple(
            qwen.sliding_window if kind == "sliding_attention" else None
            for kind in qwen.layer_types
        ),
        rope_parameters=rope,
        context_limit=qwen.max_position_embeddings,
        convolution=convolution,
        head=head,
        is_causal=is_causal,
        attention_bias=qwen.attention_bias,
        norm_eps=qwen.rms_norm_eps,
        input_embedding_scale=keys.get("input_embedding_scale", 1.0) * keys.get(IMPLIED_SCALE, 1.0),
        output_multiplier=keys.get("output_multiplier", 1.0),
        softcap=keys.get("final_logit_softcapping"),
        sample_from_anchor=sample_from_anchor,
        own_embedding=bool(keys.get("has_embed_tokens")),
        own_mask=bool(keys.get(OWN_MASK)),
        own_lm_head=bool(keys.get("has_lm_head")),
        draft_vocab_size=None if rows == qwen.vocab_size else rows,
    )


def stored_tensors(draft: Draft) -> dict[str, torch.Tensor]:
    # Engines name the codebooks without ".weight".
    return {
        name.replace("_codebook.weight", "_codebook"): tensor.contiguous().cpu()
        for name, tensor in draft.state_dict().items()
        if name != mask_file.TENSOR  # which has a file of its own
    }


def is_shortlist(path: Path) -> bool:
    """Whether this shortlist.json holds what blockdraft writes, and nothing more."""
    if not has_keys(path, "tokens"):
        return False
    stored = read_json(path)
    tokens = stored["tokens"]
    is_ids = isinstance(tokens, list) and all(type(token) is int for token in tokens)
    return len(stored) == 1 and (tokens is None or is_ids)


def own_keys(origin: Origin | None) -> dict[str, Any]:
    if origin is None:
        return {}
    return {"blockdraft": {"format_version": VERSION, **origin.to_json()}}


def stored_config(draft: Draft, origin: Origin | None) -> dict[str, Any]:
    dtype = str(draft.fc.weight.dtype).removeprefix("torch.")
    return config_to_json(draft.config) | {"dtype": dtype} | own_keys(origin)


def write_shortlist(folder: Path, tokens: list[int] | None) -> None:
    write_json(folder / SHORTLIST, {"tokens": tokens})


def write(
    folder: Path, draft: Draft, tensors: dict[str, torch.Tensor], config: dict[str, Any]
) -> None:
    with atomic(folder / WEIGHTS) as scratch:
        save_file(tensors, scratch, metadata={"format": "pt"})
    write_shortlist(folder, draft.shortlist)
    write_json(folder / "config.json", config | mask_file.write(folder, draft))


def save_draft(draft: Draft, origin: Origin, folder: Path) -> None:
    write(folder, draft, stored_tensors(draft), stored_config(draft, origin))
