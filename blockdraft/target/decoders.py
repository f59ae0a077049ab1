"""Two ways through a target's layers: transformers' own, and a fused one for Llama's kin.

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
FIXED_ROPE = ("default", "linear", "yarn", "llama3")

States = tuple[Tensor, dict[int, Tensor]]


class GenericDecoder:
    def __init__(self, backbone: nn.Module, layers: nn.ModuleList) -> None:
        self.backbone, self.layers = backbone, layers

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
    return (
        config.model_type in FUSED_FAMILIES
        and config.hidden_act == "silu"
        and config.rope_parameters.get("rope_type") in FIXED_ROPE
        and not getattr(config, "quantization_config", None)
    )


def joined(*layers: nn.Linear) -> nn.Module:
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return packed_linear(torch.cat([layer.weight for layer in layers]), bias)


def normed(states: Tensor, norm: Any) -> Tensor:
    return rms_norm(states, states.shape[-1:], norm.weight, norm.variance_epsilon)


class FusedLayer:
    """Four matmuls in place of seven, and one rotation for queries and keys together."""

    def __init__(self, source: Any, index: int) -> None:
        attention, mlp, self.layer_idx = source.self_attn, source.mlp, index
        self.norms = source.input_layernorm, source.post_attention_layernorm
        self.dim, self.scaling = attention.head_dim, attention.scaling
        self.heads = [p.out_features // self.dim for p in (attention.q_proj, attention.k_proj)]
        self.qkv = joined(attention.q_proj, attention.k_proj, attention.v_proj)
        self.gate_up = joined(mlp.gate_proj, mlp.up_proj)
        self.out, self.down = joined(attention.o_proj), joined(mlp.down_proj)
        self.head_norm: tuple[Tensor, float] | None = None
        if hasattr(attention, "q_norm"):
            norms = zip((attention.q_norm, attention.k_norm), self.heads, strict=True)
            weights = torch.cat([norm.weight.expand(count, 1, -1) for norm, count in norms])
            self.head_norm = weights, attention.q_norm.variance_epsilon
        del source.self_attn, source.mlp  # so that the weights are never held twice

    def __call__(self, states: Tensor, cos: Tensor, sin: Tensor, shared: Pass) -> Tensor:
        batch, width, _ = states.shape
        heads = self.qkv(normed(states, self.norms[0])).view(batch, width, -1, self.dim)
        both, values = heads.transpose(1, 2).split(sum(self.heads), dim=1)
        if self.head_norm is not None:
            both = rms_norm(both, (self.dim,), None, self.head_norm[1]) * self.head_norm[0]
        both = torch.addcmul(both * cos, both.roll(self.dim // 2, dims=-1), sin)
        queries, keys = both.split(self.heads, dim=1)
        mixed, _ = attend(self, queries, keys, values, blockdraft_pass=shared, scaling=self.scaling)
        states = self.out(mixed.view(batch, width, -1)).add_(states)
        gates, ups = self.gate_up(normed(states, self.norms[1])).chunk(2, dim=-1)
        return self.down(silu(gates).mul_(ups)).add_(states)


class FusedDecoder:
    """Nothing in it waits for the device, so a CUDA graph can hold it."""

    def __init__(self, backbone: Any) -> None:
        self.backbone = backbone
        self.layers = [FusedLayer(layer, index) for index, layer in enumerate(backbone.layers)]

    def __call__(self, ids: Tensor, positions: Tensor, shared: Pass, taps: Sequence[int]) -> States:
        states, tapped = self.backbone.embed_tokens(ids), {}
        cos, sin = (each[:, None] for each in self.backbone.rotary_emb(states, positions))
        first, second = sin.chunk(2, dim=-1)
        sin = torch.cat([-first, second], dim=-1)  # rotate-half is then a plain roll
        for index, layer in enumerate(self.layers):
            states = layer(states, cos, sin, shared)
            if index in taps:
                tapped[index] = states
        return normed(states, self.backbone.norm), tapped
