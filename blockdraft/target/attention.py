"""The target's attention, over our KV cache.

transformers lets a model's attention be swapped for a function. Ours owns the cache and the mask,
so one piece of code gives every family rows of different lengths and a free rollback.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from blockdraft.target.cache import KVCache, Span

NAME = "blockdraft"


@dataclass
class Pass:
    """What all layers of one forward pass share."""

    span: Span
    cache: KVCache | None
    windows: list[int | None]  # each layer's sliding window
    masks: dict[tuple[int | None, int], Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, groups: int, dtype: torch.dtype) -> Tensor:
        """The additive attention mask, built once a pass. [batch, 1, groups * width, end]"""
        if (window, groups) not in self.masks:
            blocked = self._blocked(window)
            mask = torch.zeros_like(blocked, dtype=dtype).masked_fill_(blocked, -torch.inf)
            self.masks[window, groups] = mask.repeat(1, 1, groups, 1)
        return self.masks[window, groups]

    def _blocked(self, window: int | None) -> Tensor:
        """The cache's slots that each token may not attend to. [batch, 1, width, end]"""
        span = self.span
        slots = torch.arange(span.end, device=span.positions.device).expand(len(span.positions), -1)
        blocked = slots[:, None, None] > span.slots[:, None, :, None]
        key_positions = slots
        if span.ancestors is not None:
            # Among a tree's nodes, each sees only its ancestors, and its slot is not its position.
            node_slots = span.slots[:, None, None].expand_as(span.ancestors[:, None])
            blocked.scatter_(-1, node_slots, ~span.ancestors[:, None])
            key_positions = slots.scatter(-1, span.slots, span.positions)
        if window is not None:
            blocked |= key_positions[:, None, None] <= span.positions[:, None, :, None] - window
        return blocked


def attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: Tensor | None = None,
    *,
    blockdraft_pass: Pass,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # attention sinks: a logit for each head, with no value
    **_: Any,
) -> tuple[Tensor, None]:
    """[batch, heads, width, dim] -> [batch, width, heads, dim]"""
    layer = module.layer_idx
    span = blockdraft_pass.span
    cache = blockdraft_pass.cache
    window = blockdraft_pass.windows[layer]
    batch, heads, width, dim = queries.shape
    if cache is not None:
        cache.write(layer, span, keys, values)
        keys, values = cache.read(layer, span)
    is_plain = softcap is None and s_aux is None
    # With nothing before the pass and no window in effect, the mask is the causal one.
    if is_plain and span.end == width and (not window or width <= window):
        mixed = scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2).contiguous(), None

    # Heads that share keys become extra query rows, so the cache is read once and never copied.
    groups = heads // keys.shape[1]
    queries = queries.reshape(batch, -1, groups * width, dim)
    mask = blockdraft_pass.mask(window, groups, queries.dtype)
    if is_plain:
        mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scaling)
    else:
        scores = queries @ keys.mT * (scaling or dim**-0.5)
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores + mask
        if s_aux is not None:
            sinks = s_aux.view(-1, groups).repeat_interleave(width, dim=1)[None, :, :, None]
            scores = torch.cat([scores, sinks.expand(batch, -1, -1, -1)], dim=-1)
        mixed = scores.softmax(dim=-1)[..., : keys.shape[2]] @ values
    return mixed.reshape(batch, heads, width, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, attend)
