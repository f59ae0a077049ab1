"""Two ways through a target's layers: transformers' own, and a fused one for Llama-like models.

Both take token ids and positions, and return the final states and the outputs of the tapped layers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

from blockdraft.target.attention import Pass, attend
from blockdraft.target.packed import packed_linear

FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# These take a position on each of three axes. For text all are equal, which gives the usual RoPE.
THREE_AXES = ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text")
FIXED_ROPE = ("default", "linear", "yarn", "llama3")

States = tuple[Tensor, dict[int, Tensor]]


class GenericDecoder:
    def __init__(self, backbone: nn.Module, layers: nn.ModuleList) -> None:
        self.backbone = backbone
        self.layers = layers

    def __call__(self, ids: Tensor, positions: Tensor, shared: Pass, taps: Sequence[int]) -> States:
        outputs: dict[nn.Module, Tensor] = {}

        def keep(layer: nn.Module, _: Any, output: Any) -> None:
            outputs[layer] = output[0] if isinstance(output, tuple) else output

        hooks = [self.layers[tap].register_forward_hook(keep) for tap in taps]
        try:
            hidden = self.backbone(
                input_ids=ids, position_ids=positions, use_cache=False, blockdraft_pass=shared
            ).last_hidden_state
        finally:
            for hook in hooks:
                hook.remove()
        return hidden, {tap: outputs[self.layers[tap]] for tap in taps}


def can_fuse(config: Any) -> bool:
    text = config.get_text_config()
    return (
        text.model_type in FUSED_FAMILIES + THREE_AXES
        and text.hidden_act == "silu"
        and text.rope_parameters.get("rope_type") in FIXED_ROPE
        and not any(getattr(each, "quantization_config", None) for each in (config, text))
    )


def joined(*layers: nn.Linear) -> nn.Module:
    """One layer whose output is the concatenation of theirs."""
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return packed_linear(torch.cat([layer.weight for layer in layers]), bias)


def normed(states: Tensor, norm: Any) -> Tensor:
    return rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)


class FusedLayer:
    """Four matmuls in place of seven, and one rotation for queries and keys together."""

    def __init__(self, source: Any, index: int) -> None:
        attention = source.self_attn
        mlp = source.mlp
        self.layer_idx = index
        self.attention_norm = source.input_layernorm
        self.mlp_norm = source.post_attention_layernorm
        self.dim = attention.head_dim
        self.scaling = attention.scaling
        self.heads = attention.q_proj.out_features // self.dim
        self.kv_heads = attention.k_proj.out_features // self.dim
        self.qkv = joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = joined(mlp.gate_proj, mlp.up_proj)
        self.out = joined(attention.o_proj)
        self.down = joined(mlp.down_proj)
        self.qk_norm_weight: Tensor | None = None  # [heads + kv_heads, 1, dim]
        if hasattr(attention, "q_norm"):
            query_weight = attention.q_norm.weight.expand(self.heads, 1, -1)
            key_weight = attention.k_norm.weight.expand(self.kv_heads, 1, -1)
            self.qk_norm_weight = torch.cat([query_weight, key_weight])
            self.qk_norm_eps = attention.q_norm.variance_epsilon
        # The weights must never be held twice, and a deleted module can linger in a cycle.
        attention.to("meta")
        mlp.to("meta")
        del source.self_attn, source.mlp

    def __call__(self, states: Tensor, cos: Tensor, sin: Tensor, shared: Pass) -> Tensor:
        batch, width, _ = states.shape
        qkv = self.qkv(normed(states, self.attention_norm)).view(batch, width, -1, self.dim)
        qk, values = qkv.transpose(1, 2).split(self.heads + self.kv_heads, dim=1)
        if self.qk_norm_weight is not None:
            qk = rms_norm(qk, (self.dim,), None, self.qk_norm_eps) * self.qk_norm_weight
        qk = torch.addcmul(qk * cos, qk.roll(self.dim // 2, dims=-1), sin)  # RoPE
        queries, keys = qk.split([self.heads, self.kv_heads], dim=1)
        mixed, _ = attend(self, queries, keys, values, blockdraft_pass=shared, scaling=self.scaling)
        states = self.out(mixed.view(batch, width, -1)).add_(states)
        gates, ups = self.gate_up(normed(states, self.mlp_norm)).chunk(2, dim=-1)
        return self.down(silu(gates).mul_(ups)).add_(states)


class FusedDecoder:
    """Nothing in it waits for the device, so a CUDA graph can hold it."""

    def __init__(self, backbone: Any) -> None:
        self.backbone = backbone
        self.layers = [FusedLayer(layer, index) for index, layer in enumerate(backbone.layers)]
        self.has_three_axes = backbone.config.model_type in THREE_AXES

    def rotation(self, states: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE's cosines and sines. [batch, width, dim] each"""
        if self.has_three_axes:
            positions = positions.expand(3, -1, -1)
        return self.backbone.rotary_emb(states, positions)

    def __call__(self, ids: Tensor, positions: Tensor, shared: Pass, taps: Sequence[int]) -> States:
        states = self.backbone.embed_tokens(ids)
        cos, sin = (each[:, None] for each in self.rotation(states, positions))
        first, second = sin.chunk(2, dim=-1)
        sin = torch.cat([-first, second], dim=-1)  # rotate-half is then a plain roll
        tapped = {}
        for index, layer in enumerate(self.layers):
            states = layer(states, cos, sin, shared)
            if index in taps:
                tapped[index] = states
        return normed(states, self.backbone.norm), tapped
