"""Which keys a draft's block may see, and attention under that mask."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

Mask = Tensor | BlockMask

# Below these sizes, there are too few tiles to skip for compiling a kernel to pay.
SPARSE_QUERIES = 512
SPARSE_KEYS = 8192


def visibility(
    anchors: Tensor, widths: Tensor, block: int, length: int, window: int | None, causal: bool
) -> Tensor:
    """Each block sees the context before its anchor, and its own first `widths` slots.

    [batch, anchors], [batch] -> [batch, 1, anchors * block, length + anchors * block]
    """
    index = torch.arange(anchors.shape[1] * block, device=anchors.device)
    owner, slot = index // block, index % block
    starts = anchors[:, owner, None]
    context_age = starts - torch.arange(length, device=anchors.device)
    block_age = slot[:, None] - slot
    context = context_age > 0
    own = (owner[:, None] == owner) & ((slot < widths[:, None, None]) | (block_age == 0))
    if causal:
        own = own & (block_age >= 0)
    if window is not None:
        context = context & (context_age + slot[:, None] < window)
        own = own & (block_age.abs() < window)
    return torch.cat([context, own], dim=-1)[:, None]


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
    keys, values = (each.repeat_interleave(groups, dim=1) for each in (keys, values))
    if isinstance(mask, Tensor):
        return scaled_dot_product_attention(queries, keys, values, mask)
    kernel = flex_kernel(queries.is_cuda)
    return kernel(queries.to(values.dtype), keys.to(values.dtype), values, block_mask=mask)
