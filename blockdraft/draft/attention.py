"""Attention for blocks: rotary positions, which keys a block may see, and the kernel."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import hardshrink, scaled_dot_product_attention
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from blockdraft.draft.config import DraftConfig

Mask = Tensor | BlockMask
Angles = tuple[Tensor, Tensor]  # cosines and sines, each [batch, 1, length, dim]

# Below these sizes, there are too few tiles to skip for compiling a kernel to pay.
SPARSE_QUERIES = 512
SPARSE_KEYS = 8192
NEGLIGIBLE_GRADIENT = 1e-20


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


def visibility(
    anchors: Tensor, widths: Tensor, block: int, context: Tensor, window: int | None, causal: bool
) -> Tensor:
    """Each block sees the context before its anchor, and its own first `widths` slots.

    `context` holds the positions of the context, with -1 for padding.
    [batch, anchors], [batch], [batch, length] -> [batch, 1, slots, length + slots]
    """
    index = torch.arange(anchors.shape[1] * block, device=anchors.device)
    owner = index // block  # the block that each slot belongs to
    slot = index % block
    starts = anchors[:, owner, None]
    context_age = starts - context[:, None]
    block_age = slot[:, None] - slot
    earlier = (context_age > 0) & (context[:, None] >= 0)
    own = (owner[:, None] == owner) & ((slot < widths[:, None, None]) | (block_age == 0))
    if causal:
        own = own & (block_age >= 0)
    if window is not None:
        earlier = earlier & (context_age + slot[:, None] < window)
        own = own & (block_age.abs() < window)
    return torch.cat([earlier, own], dim=-1)[:, None]


def block_sparse(mask: Tensor) -> BlockMask:
    """The same mask in tiles, of which flex_attention skips the wholly hidden ones."""

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask[row, 0, query, key]

    batch, _, queries, keys = mask.shape
    return create_block_mask(visible, batch, None, queries, keys, device=mask.device)


def for_device(mask: Tensor) -> Mask:
    is_long = mask.shape[2] >= SPARSE_QUERIES and mask.shape[3] >= SPARSE_KEYS
    return block_sparse(mask) if mask.is_cuda and is_long else mask


@cache
def flex_kernel(on_gpu: bool) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True) if on_gpu else flex_attention


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask) -> Tensor:
    """[batch, heads, width, dim], with keys and values [batch, kv heads, length, dim]"""
    groups = queries.shape[1] // keys.shape[1]
    keys = keys.repeat_interleave(groups, dim=1)
    values = values.repeat_interleave(groups, dim=1)
    for inputs in (queries, keys, values):
        if inputs.is_cpu and inputs.requires_grad:
            # Sharp attention leaves denormal gradients, which slow a CPU's matmul many times over.
            inputs.register_hook(partial(hardshrink, lambd=NEGLIGIBLE_GRADIENT))
    if isinstance(mask, Tensor):
        return scaled_dot_product_attention(queries, keys, values, mask)
    kernel = flex_kernel(queries.is_cuda)
    return kernel(queries.to(values.dtype), keys.to(values.dtype), values, block_mask=mask)
