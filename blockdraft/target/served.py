"""A target whose layers run in a server. This process holds its embedding, head and final norm.

So any decoder will do, also one that the adapter refuses or that transformers has no class for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from blockdraft import ranks
from blockdraft.config import Precision
from blockdraft.errors import InputError
from blockdraft.target.adapter import Target
from blockdraft.target.attention import Pass
from blockdraft.target.deferred import Deferred
from blockdraft.target.loading import default_device, explained, load_stop_ids, locate, pick_dtype
from blockdraft.target.packed import packed_linear
from blockdraft.target.shape import TargetShape, stated
from blockdraft.target.stored import known_config, stored_identity, stored_tensors
from blockdraft.target.tables import FinalNorm, Tables

TEXT_CONFIGS = ("text_config", "llm_config", "language_config")
NEEDED_KEYS = ("hidden_size", "vocab_size", "num_hidden_layers", "num_attention_heads")
EPS_KEYS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")
OPTIONAL_KEYS = (
    *("num_key_value_heads", "head_dim", "intermediate_size", "max_position_embeddings"),
    *("moe_intermediate_size", "num_experts_per_tok"),
    *("logit_scale", "logits_scaling", "final_logit_softcapping", *EPS_KEYS),
)
MLA_KEYS = ("kv_lora_rank", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim")


def served_config(name: str) -> Any:
    """transformers' own, or else one with those keys of config.json that mean the same in all."""
    if (config := known_config(name)) is not None:
        return config
    with explained(name, "--target"):
        outer, _ = PreTrainedConfig.get_config_dict(locate(name, "--target"))
    inner = [outer[key] for key in TEXT_CONFIGS if isinstance(outer.get(key), dict)]
    text = outer | inner[0] if inner else outer
    for key in NEEDED_KEYS:
        if type(text.get(key)) is not int or text[key] < 1:
            raise InputError(f"The config.json of {name} gives no {key}. Add it.")

    numbers = {key: value for key, value in text.items() if type(value) in (int, float)}
    keys = [*NEEDED_KEYS, *OPTIONAL_KEYS, *(MLA_KEYS if numbers.keys() >= {*MLA_KEYS} else ())]
    config = PreTrainedConfig(**{key: numbers[key] for key in keys if key in numbers})
    config.model_type = str(text.get("model_type", ""))
    config.architectures = outer.get("architectures")
    config.tie_word_embeddings = text.get("tie_word_embeddings", True)
    config.quantization_config = text.get("quantization_config")
    rope = text.get("rope_parameters")
    rope = rope.get("full_attention", rope) if isinstance(rope, dict) else numbers
    config.rope_parameters = {"rope_theta": rope.get("rope_theta", 10000)}
    return config


def served_shape(name: str) -> TargetShape:
    config = served_config(name)
    with explained(name, "--target"):
        return TargetShape.read(name, config)


def raise_if_any(error: Exception | None) -> None:
    if error is not None:
        raise error


class ServedTarget(Target):
    """It has what a draft needs of a `Target`, but makes no pass."""

    def __init__(self, name: str, precision: Precision = "auto") -> None:
        """All ranks make it together."""
        config = served_config(name)
        text = config.get_text_config()
        self.shape = served_shape(name)
        self.device = default_device()
        self.dtype = pick_dtype(precision, self.device)
        self.stop_ids = load_stop_ids(name)
        self.sharded = False
        self.is_flat = False

        tensors = stored_tensors(name, config)
        may_be_tied = any(stated(each, "tie_word_embeddings") for each in (config, text))
        size = self.shape.vocab_size, self.shape.hidden_size
        tables = Tables.find(name, tensors, size, may_be_tied)
        self.identity = ranks.on_main(partial(stored_identity, name, tensors, tables.embedding))

        self.embedding = self._loaded(tables.embedding, self.dtype)
        self.lm_head_weight = self.embedding
        if tables.head is not tables.embedding:
            self.lm_head_weight = self._loaded(tables.head, self.dtype)
        self.lm_head_bias = None
        if tables.head_bias is not None:
            self.lm_head_bias = self._loaded(tables.head_bias, self.dtype)
        self.lm_head = packed_linear(self.lm_head_weight, self.lm_head_bias)
        # A config does not say which kind the norm is. The server's log-probabilities do.
        self.final_norms = FinalNorm(
            self._loaded(tables.norm_weight, torch.float32),
            self._loaded(tables.norm_bias, torch.float32),
            eps=next((stated(text, key) for key in EPS_KEYS if stated(text, key)), 1e-6),
        ).kinds()

    @contextmanager
    def with_dummy_forwards(self) -> Iterator[None]:
        """Ranks make their own requests. If one fails, all raise its error, and none waits on."""
        fault = None
        try:
            yield
        except (InputError, OSError) as error:
            fault = error
        if ranks.anyone(fault is not None, self.device):
            ranks.on_each(partial(raise_if_any, fault))

    def _run(self, ids: Tensor, shared: Pass, taps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        raise TypeError("This target's layers run in a server.")

    def _loaded(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, since a mapped tensor holds on to its whole file."""
        values = tensor.whole() if isinstance(tensor, Deferred) else tensor
        return values.to(self.device, dtype, copy=True)
