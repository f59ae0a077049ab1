"""The target's attention, over our KV cache.

transformers lets a model's attention be swapped for a function. Ours owns the cache and the mask,
so one piece of code gives every family rows of different lengths and a free rollback.

Packed sequences and a flat cache go to flash attention (`flash.py`). All else takes a dense mask.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from blockdraft.target.cache import FlatCache, KVCache, Span
from blockdraft.target.flash import (
    BlockView,
    Segments,
    attend_block,
    flash,
    one_query_each,
    takes_heads_of,
)

NAME = "blockdraft"


@dataclass
class Pass:
    """What all layers of one forward pass share."""

    span: Span
    cache: KVCache | None
    windows: list[int | None]  # each layer's sliding window
    chunks: dict[int, int] = field(default_factory=dict)  # as in `TargetShape`
    kv_sources: dict[int, int] = field(default_factory=dict)
    masks: dict[tuple[int | None, int | None, int], Tensor] = field(default_factory=dict)
    contexts: dict[int | None, Segments] = field(default_factory=dict)
    views: dict[int | None, BlockView] = field(default_factory=dict)
    needs_mask: bool = False  # whether a layer did what flash attention cannot

    def context(self, window: int | None) -> Segments:
        """In a flat cache, the keys that each row's one new token sees, its own included."""
        if window not in self.contexts:
            counts = (self.span.positions[:, 0] + 1).clamp(max=window or self.span.end)
            starts = self.span.slots[:, 0] + 1 - counts
            most_keys = min(window or self.span.end, self.span.end)
            self.contexts[window] = one_query_each(starts, counts, most_keys)
        return self.contexts[window]

    def view(self, window: int | None) -> BlockView:
        """In a flat cache, what each node of a chain or a tree sees."""
        if window not in self.views:
            span = self.span
            sees = span.ancestors
            if sees is None:
                sees = span.positions[:, :, None] >= span.positions[:, None]
            self.views[window] = BlockView.of(
                span.first_slots, span.positions, sees, window, span.end
            )
        return self.views[window]

    def mask(
        self, window: int | None, groups: int, dtype: torch.dtype, chunk: int | None = None
    ) -> Tensor:
        """The additive attention mask, built once a pass. [batch, 1, groups * width, end]"""
        if (window, chunk, groups) not in self.masks:
            blocked = self._blocked(window, chunk)
            mask = torch.zeros_like(blocked, dtype=dtype).masked_fill_(blocked, -torch.inf)
            self.masks[window, chunk, groups] = mask.repeat(1, 1, groups, 1)
        return self.masks[window, chunk, groups]

    def _blocked(self, window: int | None, chunk: int | None) -> Tensor:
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
        if chunk is not None:
            blocked |= (
                key_positions[:, None, None] < span.positions[:, None, :, None] // chunk * chunk
            )
        return blocked

    def cached(self, cache: KVCache, layer: int) -> tuple[Tensor, Tensor]:
        """The keys and values that a layer attends to, which may be another's."""
        return cache.read(self.kv_sources.get(layer, layer), self.span)


@dataclass(frozen=True)
class Temperature:
    """Llama 4 sharpens the attention of its layers without RoPE, in steps as positions rise."""

    step: int
    strength: float

    def applied(self, queries: Tensor, positions: Tensor) -> Tensor:
        """[batch, heads, width, dim], [batch, width]"""
        scales = 1 + self.strength * torch.log1p(((positions + 1) // self.step).float())
        return (queries * scales[:, None, :, None]).to(queries.dtype)


def take_over_temperatures(layers: Any) -> None:
    """Leave them to `attend`. The model's own code takes positions from transformers' cache."""
    for module in layers.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.attn_temperature_tuning = False
            module.blockdraft_temperature = Temperature(module.floor_scale, module.attn_scale)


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
    chunk = blockdraft_pass.chunks.get(layer)
    batch, heads, width, dim = queries.shape
    if temperature := getattr(module, "blockdraft_temperature", None):
        queries = temperature.applied(queries, span.positions)
    if cache is not None and layer not in blockdraft_pass.kv_sources:
        cache.write(layer, span, keys, values)
    if span.segments is not None or isinstance(cache, FlatCache):
        scale = scaling or dim**-0.5
        return attend_flat(blockdraft_pass, layer, queries, keys, values, scale), None

    if cache is not None:
        keys, values = blockdraft_pass.cached(cache, layer)
    is_plain = softcap is None and s_aux is None
    if chunk or not (is_plain and takes_heads_of(dim) and values.shape[-1] == dim):
        blockdraft_pass.needs_mask = True
    groups = heads // keys.shape[1]
    # With nothing before the pass and no window or chunk in effect, the mask is the causal one.
    if is_plain and span.end == width and width <= (window or chunk or width):
        if not queries.is_cpu and queries.dtype == torch.float32:
            # A GPU's only fused fp32 kernel takes no grouped heads, and the other holds all scores.
            keys = keys.repeat_interleave(groups, dim=1)
            values = values.repeat_interleave(groups, dim=1)
        mixed = scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2).contiguous(), None

    # Heads that share keys become extra query rows, so the cache is read once and never copied.
    queries = queries.reshape(batch, -1, groups * width, dim)
    mask = blockdraft_pass.mask(window, groups, queries.dtype, chunk)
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


def attend_flat(
    shared: Pass, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scale: float
) -> Tensor:
    """By flash attention. [batch, heads, width, dim] -> [batch, width, heads, dim]"""
    span = shared.span
    window = shared.windows[layer]
    if shared.cache is None:
        seen = keys[0].transpose(0, 1).contiguous(), values[0].transpose(0, 1).contiguous()
    else:
        seen = shared.cached(shared.cache, layer)

    if span.segments is not None:
        packed = queries[0].transpose(0, 1)
        mixed, _ = flash(packed, *seen, span.segments, scale, causal=True, window=window)
        return mixed[None].contiguous()
    if queries.shape[2] == 1:
        mixed, _ = flash(queries[:, :, 0], *seen, shared.context(window), scale)
        return mixed[:, None].contiguous()
    mixed = attend_block(seen, shared.view(window), scale, queries, keys, values)
    return mixed.transpose(1, 2).contiguous()


AttentionInterface.register(NAME, attend)
