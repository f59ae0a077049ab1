"""The draft's attention in decoding: one block in each row, over the KV cache of its context.

The context is read where it lies, once for all heads that share it. A draft with a sliding
window reads only that. Where sequences have rows it keeps it in a ring, so its cache is bounded
too. A flat cache gives it the same slots as the target, for every token.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from blockdraft.draft.attention import Attend, KeysValues
from blockdraft.draft.config import DraftConfig
from blockdraft.target.cache import FlatCache, KVCache, Span
from blockdraft.target.flash import BlockView, attend_block


class RingCache(KVCache):
    """A sequence may outgrow its row. Each token then takes the place of the oldest."""

    def write(self, layer: int, span: Span, keys: Tensor, values: Tensor) -> None:
        super().write(layer, replace(span, slots=span.slots % self.capacity), keys, values)


def over_cache(
    config: DraftConfig, cache: KVCache, span: Span, anchors: Tensor, max_guesses: Tensor
) -> Sequence[Attend]:
    """Each layer's attention, after the pass of `span`.

    `max_guesses` shortens blocks at an answer's end. It and the anchors' positions are [batch].
    """
    widths = config.block_size - config.guesses + max_guesses
    positions = anchors[:, None] + torch.arange(config.block_size, device=anchors.device)
    kinds = set(zip(config.windows, config.causal_layers(), strict=True))
    sees = {window: within_block(widths, config.block_size, causal) for window, causal in kinds}
    layers = [(cache.read(layer, span), window) for layer, window in enumerate(config.windows)]
    scale = config.head_dim**-0.5

    if isinstance(cache, FlatCache):
        views = {
            window: BlockView.of(span.first_slots, positions, own, window, span.end)
            for window, own in sees.items()
        }
        return [partial(attend_block, cached, views[window], scale) for cached, window in layers]
    context = held_positions(anchors, min(span.end, cache.capacity), cache.capacity)
    masks = {window: blocked(positions, own, window, context) for window, own in sees.items()}
    return [partial(attend_rows, cached, masks[window], scale) for cached, window in layers]


def within_block(widths: Tensor, block: int, causal: bool) -> Tensor:
    """A slot sees itself, and its block's first `widths` slots. [batch] -> [batch, block, block]"""
    slot = torch.arange(block, device=widths.device)
    sees = (slot < widths[:, None, None]) | (slot[:, None] == slot)
    return sees & (slot[:, None] >= slot) if causal else sees


def held_positions(anchors: Tensor, length: int, capacity: int) -> Tensor:
    """The newest position before the anchor that each of a row's first slots can hold. It is
    negative where there is none. [batch] -> [batch, length]"""
    newest = anchors[:, None] - 1
    return newest - (newest - torch.arange(length, device=anchors.device)) % capacity


def blocked(positions: Tensor, sees: Tensor, window: int | None, context: Tensor) -> Tensor:
    """The keys of a row and of its block that a slot may not see. [batch, 1, block, keys]"""
    before_anchor = (context >= 0)[:, None].expand(-1, positions.shape[1], -1)
    seen = torch.cat([before_anchor, sees], dim=-1)
    if window is not None:
        ages = positions[:, :, None] - torch.cat([context, positions], dim=1)[:, None]
        seen &= ages.abs() < window
    return ~seen[:, None]


def attend_rows(
    cached: KeysValues, hidden: Tensor, scale: float, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """[batch, heads, block, dim], with keys and values [batch, kv heads, length or block, dim]"""
    batch, heads, block, dim = queries.shape
    context_keys, context_values = cached
    # Heads that share keys become extra query rows.
    grouped = (queries * scale).reshape(batch, keys.shape[1], -1, dim)
    scores = torch.cat([grouped @ context_keys.mT, grouped @ keys.mT], dim=-1)
    scores.view(batch, heads, block, -1).masked_fill_(hidden, -torch.inf)
    on_context, on_block = scores.softmax(dim=-1).split([context_keys.shape[2], block], dim=-1)
    return (on_context @ context_values).add_(on_block @ values).view_as(queries)
