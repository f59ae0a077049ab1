"""A draft at decoding time: one pass scores every slot's candidates after every predecessor."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from blockdraft.draft.heads import head_scores
from blockdraft.draft.network import Draft
from blockdraft.target.adapter import Target, shape_logits
from blockdraft.target.cache import KVCache, Span
from blockdraft.target.packed import packed_linear

DFLASH_CANDIDATES = 64  # with no selector


class Shortlist(NamedTuple):
    """The output head for the tokens that a draft was trained on, a small part of the whole."""

    ids: Tensor
    head: nn.Module

    @classmethod
    def of(cls, draft: Draft, target: Target) -> "Shortlist | None":
        if draft.shortlist is None or 2 * len(draft.shortlist) > draft.config.vocab_size:
            return None
        ids = torch.tensor(draft.shortlist, device=target.device)
        return cls(ids, packed_linear(target.head_weight[ids]))


class Proposal(NamedTuple):
    candidates: Tensor  # [batch, slots, k]
    # After each candidate of the slot before (in the first slot, the anchor), then after any other
    # token. A draft with no selector has only that last row.
    scores: Tensor  # [batch, slots, k + 1, k]
    others: Tensor  # [batch, slots]: the log-sum-exp of all other tokens' logits


class Proposer:
    def __init__(
        self, draft: Draft, target: Target, cache: KVCache, shortlist: Shortlist | None = None
    ) -> None:
        self.draft, self.target, self.cache, self.shortlist = draft, target, cache, shortlist

    def observe(self, features: Tensor, span: Span) -> None:
        """Add a target pass to the context. A later pass overwrites its rejected tokens."""
        context = self.draft.context(features, span.positions)
        for layer, (keys, values) in enumerate(self.draft.keys_values(context)):
            self.cache.write(layer, span, keys, values)

    def states(self, tokens: Tensor, anchors: Tensor, span: Span, widths: Tensor) -> Tensor:
        """The anchors' ids and positions, [batch] -> [batch, block - 1, hidden]"""
        context = [self.cache.read(layer, span) for layer in range(len(self.draft.layers))]
        table = self.target.embedding
        return self.draft(table, tokens[:, None], anchors[:, None], context, widths - 1)[:, 0]

    def propose(self, tokens: Tensor, anchors: Tensor, span: Span, widths: Tensor) -> Proposal:
        config, head = self.draft.config, self.draft.head
        hidden = self.states(tokens, anchors, span, widths)
        logits = (self.shortlist.head if self.shortlist else self.target.head)(hidden)
        logits = shape_logits(logits, config.output_multiplier, config.softcap).float()
        count = config.head.top_k if config.head else DFLASH_CANDIDATES
        best, places = logits.topk(min(count, logits.shape[-1]))
        others = logits.scatter_(-1, places, -torch.inf).logsumexp(dim=-1)
        candidates = self.shortlist.ids[places] if self.shortlist else places
        scores = best[:, :, None]
        if head is not None:
            first = tokens[:, None, None].expand_as(candidates[:, :1])
            pairs = head_scores(head, hidden, torch.cat([first, candidates[:, :-1]], 1), candidates)
            scores = scores + pad(pairs, (0, 0, 0, 1))
        return Proposal(candidates, scores, others)
