"""Where an answer leaves plain decoding, and whether rounding explains it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from blockdraft.config import Sampling
from blockdraft.eval.results import Difference
from blockdraft.inference.sampling import Stream, draw, noise_keys, penalized, warp
from blockdraft.inference.sequence import Sequence
from blockdraft.target.adapter import Target

NUDGES = 16  # random ones, for a token at the edge of top-p


def rounding(dtype: torch.dtype) -> float:
    """How far a logit may move with the order of sums, as a share of the largest."""
    steps = 1 if dtype.itemsize == 2 else 128  # sums in 16 bits are accumulated in 32
    return torch.finfo(dtype).eps * steps


@torch.no_grad()
def logits_along(
    target: Target, sampling: Sampling, prompt: list[int], tokens: list[int]
) -> Iterator[Tensor]:
    """What each token was chosen from, in one pass with no draft. [vocabulary] each"""
    ids = torch.tensor([prompt + tokens], device=target.device)
    passes = target.prefill(ids[:, :-1], 0, None, ())
    hidden = torch.cat([states[0] for _, states, _ in passes])[len(prompt) - 1 :]
    seen = torch.zeros(target.shape.vocab_size, dtype=torch.bool, device=target.device)
    seen[prompt] = True
    rows = (row for chunk in hidden.split(64) for row in target.logits(chunk))
    for token, logits in zip(tokens, rows, strict=True):
        yield penalized(logits, seen, sampling.repetition_penalty)
        seen[token] = True


def first_difference(
    target: Target, number: int, ours: Sequence, plain: Sequence
) -> Difference | None:
    """For the prompt with this number."""
    if ours.tokens == plain.tokens:
        return None
    shared = min(len(ours.tokens), len(plain.tokens))
    position = next((n for n in range(shared) if ours.tokens[n] != plain.tokens[n]), shared)
    rivals = [each.tokens[position] for each in (ours, plain) if position < len(each.tokens)]
    request = plain.request
    context = request.prompt + plain.tokens[:position]
    (logits,) = logits_along(target, request.sampling, context, rivals[:1])
    best, second = logits.topk(2).values.tolist()

    near_tie = False
    if len(rivals) == 2:  # otherwise one answer stopped early
        winners = possible_winners(logits, rivals, request.sampling, len(context), target.dtype)
        near_tie = set(rivals) <= winners
    return {
        "prompt": number,
        "position": position,
        "logit_gap": best - second,
        "near_tie": near_tie,
    }


def possible_winners(
    logits: Tensor, rivals: list[int], sampling: Sampling, position: int, dtype: torch.dtype
) -> set[int]:
    """The tokens that are chosen when the logits move within their rounding."""
    generator = torch.Generator().manual_seed(0)
    nudges = (2 * torch.rand(NUDGES, len(logits), generator=generator) - 1).to(logits.device)
    # The first two each favour one rival as far as rounding can.
    nudges[:2] = -1
    nudges[[0, 1], rivals] = 1
    moved = logits + nudges * rounding(dtype) * logits.abs().max()
    if sampling.temperature == 0:
        return set(moved.argmax(dim=-1).tolist())
    seeds = torch.tensor([sampling.seed or 0], device=logits.device)
    (keys,) = noise_keys(seeds, torch.tensor([[position]], device=logits.device))
    return set(draw(warp(moved, sampling), keys.expand(NUDGES), Stream.TARGET).tolist())
