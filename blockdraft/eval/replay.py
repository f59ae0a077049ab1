"""The passes of greedy decoding, replayed from the guesses that each anchor would keep."""

from collections.abc import Iterable

import torch
from torch import Tensor

from blockdraft.data.batches import Anchored, Batch, collate
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.eval.acceptance import loops
from blockdraft.target.adapter import Target
from blockdraft.target.trace import top_tokens


def block_states(draft: Draft, target: Target, batch: Batch, features: Tensor) -> Tensor:
    """[batch, anchors, slots, hidden]"""
    positions = torch.arange(features.shape[1], device=features.device)[None]
    context = draft.context(features, positions)
    return draft(target.embedding, batch.previous[..., 0], batch.anchors, context)


def kept_guesses(draft: Draft, target: Target, batch: Batch, states: Tensor) -> Tensor:
    """How many guesses each block would keep. [batch, anchors]

    The output head is most of the work, so a slot goes through it only if all before it stand.
    """
    dflash2, selector = draft.config.dflash2, draft.candidate_selector
    kept = torch.zeros_like(batch.anchors)
    for slot in range(states.shape[2]):
        standing = (kept == slot) & batch.trained[..., slot]
        rows = standing.clone()
        rows[0, 0] = True  # a sharded selector needs a call from every rank
        hidden, count = states[:, :, slot][rows], dflash2.selector_top_k if dflash2 else 1
        candidates, logits = top_tokens(target, hidden.to(target.dtype), count)
        if selector is not None:
            logits += selector(hidden, batch.previous[..., slot][rows], candidates)
        guesses = candidates.gather(-1, logits.argmax(dim=-1, keepdim=True))[:, 0]
        kept[rows] += standing[rows] & (guesses == batch.top_ids[:, :, slot, 0][rows])
    return kept


def replay(kept: list[int]) -> list[int]:
    """The tokens that each pass would produce, from the guesses kept at consecutive anchors."""
    produced: list[int] = []
    anchor = 0
    while anchor < len(kept):
        produced.append(kept[anchor] + 1)
        anchor += produced[-1]
    return produced


def whole_passes(kept: list[int]) -> list[int]:
    """The same over all anchors of an answer, whose last pass adds no token past its end."""
    produced = replay(kept)
    return produced and [*produced[:-1], len(kept) - sum(produced[:-1])]


@torch.no_grad()
def replayed_passes(draft: Draft, features: Features, sample: Sample) -> list[int]:
    """Guesses must equal the target's likeliest tokens, which may come from the cache."""
    anchors, target = torch.arange(sample.start, len(sample.ids) - 1), features.target
    if not len(anchors):
        return []
    batch = collate([Anchored(sample, anchors)], features, draft.config.block_size)
    states = block_states(draft, target, batch, batch.features.to(target.dtype))
    return whole_passes(kept_guesses(draft, target, batch, states)[0].tolist())


def replayed_length(draft: Draft, features: Features, samples: Iterable[Sample]) -> float:
    """The acceptance length over whole answers, without those that loop."""
    clean = (sample for sample in samples if not loops(sample.ids[sample.start :].tolist()))
    produced = [n for sample in clean for n in replayed_passes(draft, features, sample)]
    if not produced:
        raise InputError("No answer is left to replay. Prepare more prompts.")
    return sum(produced) / len(produced)
