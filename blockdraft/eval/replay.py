"""Greedy decoding, replayed over answers that already exist.

One draft pass gives the block at every anchor of an answer. Walking from anchor to anchor by the
accepted guesses then gives the passes that decoding would make, with no decoding. Validation,
`eval --estimate` and the benchmarks all measure acceptance with `replay`.
"""

import torch
from torch import Tensor

from blockdraft.data.batches import Batch
from blockdraft.draft.heads import head_scores
from blockdraft.draft.network import Draft
from blockdraft.target.adapter import Target
from blockdraft.target.trace import top_tokens

ANCHORS_AT_ONCE = 128  # of a whole answer, as the mask grows with their square


@torch.no_grad()
def replay(
    draft: Draft, target: Target, batch: Batch, anchors_at_once: int | None = None
) -> Tensor:
    """The tokens that the pass at each anchor produces, or 0 where none starts. [batch, anchors]

    Each row's anchors must be consecutive. A guess is right if it equals the first of `top_ids`.
    """
    context = draft.context(batch.features)
    parts = []
    for part in batch.split(anchors_at_once or batch.anchors.shape[1]):
        states = draft(target.embedding, part.anchor_tokens, part.anchors, context)
        parts.append(accepted_guesses(draft, target, part, states))
    # The target adds a token of its own, unless the answer has ended.
    lengths = (torch.cat(parts, dim=1) + 1).minimum(batch.remaining)

    visited = torch.zeros(lengths.shape, dtype=torch.bool)
    for row, steps in enumerate(lengths.tolist()):
        anchor = 0
        while anchor < len(steps) and steps[anchor]:
            visited[row, anchor] = True
            anchor += steps[anchor]
    return lengths.where(visited.to(lengths.device), 0)


def accepted_guesses(draft: Draft, target: Target, batch: Batch, states: Tensor) -> Tensor:
    """How many guesses of each block the target would accept. [batch, anchors]

    Logits are most of the work, so a slot gets them only if all guesses before it are accepted.
    """
    top_k = draft.config.head.top_k if draft.config.head else 1
    accepted = torch.zeros_like(batch.anchors)
    for slot in range(draft.config.guesses):
        alive = (accepted == slot) & batch.trained[..., slot]
        computed = alive.clone()
        computed[0, 0] = True  # under FSDP or ZeRO every rank must call the head
        hidden = states[:, :, slot][computed]
        candidates, logits = top_tokens(target, hidden.to(target.dtype), top_k)
        if draft.head is not None:
            previous = batch.previous[..., slot, None][computed]
            logits += head_scores(draft.head, hidden, previous, candidates)[:, 0]
        guesses = candidates.gather(-1, logits.argmax(dim=-1, keepdim=True))[:, 0]
        is_right = guesses == batch.top_ids[:, :, slot, 0][computed]
        accepted[computed] += alive[computed] & is_right
    return accepted


def replay_answer(draft: Draft, target: Target, batch: Batch) -> list[int]:
    """The tokens that each pass produces, for a batch that holds one whole answer."""
    batch = batch._replace(features=batch.features.to(target.dtype))
    (lengths,) = replay(draft, target, batch, ANCHORS_AT_ONCE).tolist()
    return [length for length in lengths if length]
