"""Greedy decoding, replayed over answers that already exist.

One draft pass gives the block at every anchor of an answer. Walking from anchor to anchor by the
accepted guesses then gives the passes that decoding would make, with no decoding. Validation,
`eval --estimate` and the benchmarks all measure acceptance with `replay`.
"""

import torch
from torch import Tensor

from blockdraft.data.batches import Batch
from blockdraft.draft.config import SelectorConfig
from blockdraft.draft.heads import Markov
from blockdraft.draft.network import Draft
from blockdraft.target.adapter import Target
from blockdraft.target.top import greedy, largest
from blockdraft.target.trace import in_chunks

ANCHORS_AT_ONCE = 128  # of a whole answer, as the mask grows with their square


@torch.no_grad()
def replay(
    draft: Draft, target: Target, batch: Batch, anchors_at_once: int | None = None
) -> Tensor:
    """The tokens that the pass at each anchor produces, or 0 where none starts. [batch, anchors]

    Each row's anchors must be consecutive. A guess is right if it equals the first of `top_ids`.
    """
    context = draft.context(batch.features)
    markov_keys = None
    if isinstance(draft.head, Markov):
        rows = torch.arange(draft.config.lm_head_rows, device=batch.anchors.device)
        markov_keys = draft.head.keys(rows)
    parts = []
    for part in batch.split(anchors_at_once or batch.anchors.shape[1]):
        states = draft(target.embedding, part.anchor_tokens, part.anchors, context)
        parts.append(accepted_guesses(draft, target, part, states, markov_keys))
    # The target adds a token of its own, unless the answer has ended.
    lengths = (torch.cat(parts, dim=1) + 1).minimum(batch.remaining)

    visited = torch.zeros(lengths.shape, dtype=torch.bool)
    for row, steps in enumerate(lengths.tolist()):
        anchor = 0
        while anchor < len(steps) and steps[anchor]:
            visited[row, anchor] = True
            anchor += steps[anchor]
    return lengths.where(visited.to(lengths.device), 0)


def accepted_guesses(
    draft: Draft, target: Target, batch: Batch, states: Tensor, markov_keys: Tensor | None
) -> Tensor:
    """How many guesses of each block the target would accept. [batch, anchors]

    Logits are most of the work, so a slot gets them only if all guesses before it are accepted.
    """
    accepted = torch.zeros_like(batch.anchors)
    queries = states[..., :0] if draft.head is None else draft.head.queries(states, batch.previous)
    for slot in range(draft.config.guesses):
        alive = (accepted == slot) & batch.trained[..., slot]
        computed = alive.clone()
        computed[0, 0] = True  # under FSDP or ZeRO every rank must call the head
        hidden = states[:, :, slot][computed].to(target.dtype)
        slot_queries = queries[:, :, slot][computed]
        parts = zip(in_chunks(target, hidden), in_chunks(target, slot_queries), strict=True)
        rows = torch.cat([best_rows(draft, target, *part, markov_keys) for part in parts])
        is_right = draft.tokens_of(rows) == batch.top_ids[:, :, slot, 0][computed]
        accepted[computed] += alive[computed] & is_right
    return accepted


def best_rows(
    draft: Draft, target: Target, hidden: Tensor, queries: Tensor, markov_keys: Tensor | None
) -> Tensor:
    """Each slot's guess, as a row of the draft's LM head. [slots, hidden], [slots, rank]"""
    lm_head = target.lm_head if draft.lm_head is None else draft.lm_head
    logits = draft.scale_logits(lm_head(hidden))
    if markov_keys is not None:
        return greedy(logits.float() + queries @ markov_keys.T)
    if draft.head is None or not isinstance(draft.config.head, SelectorConfig):
        return greedy(logits)
    best, candidates = largest(logits, draft.config.head.top_k)
    scores = best.float() + (queries[:, None] @ draft.head.keys(candidates).mT)[:, 0]
    return candidates.gather(-1, scores.argmax(dim=-1, keepdim=True))[:, 0]


def replay_answer(draft: Draft, target: Target, batch: Batch) -> list[int]:
    """The tokens that each pass produces, for a batch that holds one whole answer."""
    batch = batch._replace(features=batch.features.to(target.dtype))
    (lengths,) = replay(draft, target, batch, ANCHORS_AT_ONCE).tolist()
    return [length for length in lengths if length]
