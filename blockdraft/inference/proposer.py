"""A draft at decoding time: one pass gives a block of guesses."""

import torch
from torch import Tensor

from blockdraft.inference.rules import Proposal, Rule
from blockdraft.model.cache import KVCache, Span
from blockdraft.model.draft import Draft
from blockdraft.model.target import Target, shape_logits

DFLASH_CANDIDATES = 64  # with no selector, a sampled guess is drawn from this many tokens


class Proposer:
    def __init__(self, draft: Draft, target: Target, cache: KVCache) -> None:
        self.draft, self.target, self.cache = draft, target, cache

    def observe(self, features: Tensor, span: Span) -> None:
        """Add a target pass to the context. A later pass overwrites its rejected tokens."""
        context = self.draft.context(features, span.positions)
        for layer, (keys, values) in enumerate(self.draft.keys_values(context)):
            self.cache.write(layer, span, keys, values)

    def states(self, anchors: Tensor, span: Span, widths: Tensor) -> Tensor:
        """[batch] -> [batch, width - 1, hidden]"""
        context = [self.cache.read(layer, span) for layer in range(len(self.draft.layers))]
        starts = span.positions[:, :1]
        hidden = self.draft(self.target.embedding, anchors[:, None], starts, context, widths)
        return hidden[:, 0, : span.positions.shape[1] - 1]

    def propose(
        self, anchors: Tensor, span: Span, widths: Tensor, rule: Rule, keys: Tensor
    ) -> Proposal:
        config, selector = self.draft.config, self.draft.candidate_selector
        hidden = self.states(anchors, span, widths)
        logits = shape_logits(self.target.head(hidden), config.output_multiplier, config.softcap)
        count = config.dflash2.selector_top_k if config.dflash2 else DFLASH_CANDIDATES
        logits, candidates = logits.topk(min(count, config.vocab_size))
        chain = [anchors]
        for slot in range(hidden.shape[1]):
            if selector is not None:
                logits[:, slot] += selector(hidden[:, slot], chain[-1], candidates[:, slot])
            choice = rule.guess(logits[:, slot], candidates[:, slot], keys[:, slot])
            chain.append(candidates[:, slot].gather(-1, choice[:, None])[:, 0])
        return Proposal(torch.stack(chain[1:], dim=1), candidates, logits)
