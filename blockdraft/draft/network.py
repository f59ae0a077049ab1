"""The draft network. Training and decoding call the same forward, with many anchors or one."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad, rms_norm, silu
from torch.utils.checkpoint import checkpoint
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from blockdraft.draft.attention import Mask, attend, for_device, visibility
from blockdraft.draft.config import DraftConfig
from blockdraft.draft.heads import BlockConvolution, Selector

KeysValues = tuple[Tensor, Tensor]  # each [batch, kv heads, length, dim]
Angles = tuple[Tensor, Tensor]  # cosines and sines, each [batch, 1, length, dim]


class Context(NamedTuple):
    """Projected features. In training each layer takes its own keys from them, inside its forward,
    which is the only place where a sharded layer's weights are whole."""

    states: Tensor  # [batch, length, hidden]
    angles: Angles


class Rotary(nn.Module):
    frequency_bits: Tensor

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        reference = Qwen3RotaryEmbedding(
            Qwen3Config(
                head_dim=config.head_dim,
                rope_parameters=dict(config.rope_parameters),
                max_position_embeddings=config.context_limit,
            )
        )
        self.scale = reference.attention_scaling
        # Held as integers, the frequencies follow the module's device but never its dtype.
        bits = reference.inv_freq.detach().repeat(2).view(torch.int32)
        self.register_buffer("frequency_bits", bits, persistent=False)

    def forward(self, positions: Tensor) -> Angles:
        angles = positions[:, None, :, None] * self.frequency_bits.view(torch.float32)
        return angles.cos() * self.scale, angles.sin() * self.scale


def rotate(heads: Tensor, angles: Angles) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    turned = heads * angles[0] + torch.cat([-second, first], dim=-1) * angles[1]
    return turned.to(heads.dtype)


class Norm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # Under autocast a projection's bf16 output meets an fp32 weight.
        return rms_norm(x.to(self.weight.dtype), self.normalized_shape, self.weight, self.eps)


class Attention(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.head_dim = dim
        self.q_proj = nn.Linear(hidden, config.heads * dim, bias)
        self.k_proj = nn.Linear(hidden, config.kv_heads * dim, bias)
        self.v_proj = nn.Linear(hidden, config.kv_heads * dim, bias)
        self.o_proj = nn.Linear(config.heads * dim, hidden, bias)
        self.q_norm = Norm(dim, config.norm_eps)
        self.k_norm = Norm(dim, config.norm_eps)

    def split(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (-1, self.head_dim)).transpose(1, 2)

    def keys_values(self, states: Tensor, angles: Angles) -> KeysValues:
        keys = rotate(self.k_norm(self.split(self.k_proj(states))), angles)
        return keys, self.split(self.v_proj(states))

    def forward(
        self, blocks: Tensor, context: Context | KeysValues, angles: Angles, mask: Mask
    ) -> Tensor:
        states = blocks.flatten(1, 2)
        queries = rotate(self.q_norm(self.split(self.q_proj(states))), angles)
        earlier = self.keys_values(*context) if isinstance(context, Context) else context
        own = self.keys_values(states, angles)
        keys, values = (torch.cat(parts, dim=2) for parts in zip(earlier, own, strict=True))
        mixed = attend(queries, keys, values, mask)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)).view_as(blocks)


class MLP(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.mlp_size, bias=False)
        self.down_proj = nn.Linear(config.mlp_size, config.hidden_size, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        return self.down_proj(silu(self.gate_proj(states)) * self.up_proj(states))


class Layer(nn.Module):
    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        hidden, dflash2 = config.hidden_size, config.dflash2
        self.input_layernorm = Norm(hidden, config.norm_eps)
        self.self_attn = Attention(config)
        self.attention_conv = BlockConvolution(hidden, dflash2) if dflash2 else None
        self.post_attention_layernorm = Norm(hidden, config.norm_eps)
        self.mlp = MLP(config)
        self.mlp_conv = BlockConvolution(hidden, dflash2) if dflash2 else None

    def forward(
        self, blocks: Tensor, context: Context | KeysValues, angles: Angles, mask: Mask
    ) -> Tensor:
        attention = partial(self.self_attn, context=context, angles=angles, mask=mask)
        for norm, convolution, sublayer in (
            (self.input_layernorm, self.attention_conv, attention),
            (self.post_attention_layernorm, self.mlp_conv, self.mlp),
        ):
            normed = norm(blocks)
            blocks = blocks + (convolution(normed, sublayer) if convolution else sublayer(normed))
        return blocks


class Draft(nn.Module):
    """DFlash or DFlash2. Module names are those of the checkpoint."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        hidden, dflash2 = config.hidden_size, config.dflash2
        self.config = config
        self.recompute = False  # activation checkpointing
        self.shortlist: list[int] | None = None  # the tokens that its training covered, if known
        self.fc = nn.Linear(len(config.target_layer_ids) * hidden, hidden, bias=False)
        self.hidden_norm = Norm(hidden, config.norm_eps)
        self.rotary = Rotary(config)
        self.layers = nn.ModuleList(Layer(config) for _ in config.windows)
        self.norm = Norm(hidden, config.norm_eps)
        self.candidate_selector = (
            Selector(hidden, config.vocab_size, dflash2.selector_rank) if dflash2 else None
        )

    def context(self, features: Tensor, positions: Tensor) -> Context:
        """[batch, length, taps * hidden], [batch, length]"""
        return Context(self.hidden_norm(self.fc(features)), self.rotary(positions))

    def keys_values(self, context: Context) -> list[KeysValues]:
        """Each layer's, for a cache."""
        attentions = (module for module in self.modules() if isinstance(module, Attention))
        return [attention.keys_values(*context) for attention in attentions]

    def forward(
        self,
        table: Tensor,
        tokens: Tensor,
        anchors: Tensor,
        context: Context | Sequence[KeysValues],
        widths: Tensor | None = None,
    ) -> Tensor:
        """The state of every slot after an anchor. -> [batch, anchors, block - 1, hidden]

        `table` is the target's embedding. `tokens` and `anchors`, each [batch, anchors], are the
        anchors' ids and positions. `widths`, [batch], shortens blocks at the end of an answer.
        """
        config, block = self.config, self.config.block_size
        if widths is None:
            widths = anchors.new_full(anchors.shape[:1], block)
        ids = pad(tokens[..., None], (0, block - 1), value=config.mask_token_id)
        blocks = embedding(ids, table).to(self.norm.weight.dtype) * config.input_embedding_scale
        positions = anchors[..., None] + torch.arange(block, device=anchors.device)
        angles = self.rotary(positions.flatten(1))
        contexts: Sequence[Context | KeysValues]
        if isinstance(context, Context):
            contexts, length = [context] * len(self.layers), context.states.shape[1]
        else:
            contexts, length = context, context[0][0].shape[2]
        masks = {}
        for window, causal in set(zip(config.windows, config.causal_layers(), strict=True)):
            masks[window] = for_device(visibility(anchors, widths, block, length, window, causal))
        for layer, own, window in zip(self.layers, contexts, config.windows, strict=True):
            run = partial(checkpoint, layer, use_reentrant=False) if self.recompute else layer
            blocks = run(blocks, own, angles, masks[window])
        return self.norm(blocks[:, :, 1:])
