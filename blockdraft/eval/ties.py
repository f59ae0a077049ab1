"""Where an answer leaves plain decoding, and whether rounding explains it."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from blockdraft.config import Sampling
from blockdraft.inference.loop import Answer
from blockdraft.inference.sampling import Stream, draw, noise_keys, penalized, warp
from blockdraft.target.adapter import Target

NUDGES = 16  # random ones, for a token at the edge of top-p


def rounding(dtype: torch.dtype) -> float:
    """How far a logit may move with the order of sums, as a share of the largest."""
    return torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 128)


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
    target: Target, sampling: Sampling, ours: Answer, plain: Answer
) -> dict[str, Any] | None:
    """It is a near tie if either token can win when the logits move within their rounding."""
    if ours.tokens == plain.tokens:
        return None
    request, pairs = plain.request, zip(ours.tokens, plain.tokens, strict=False)
    position = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    rivals = ours.tokens[position : position + 1] + plain.tokens[position : position + 1]
    (logits,) = logits_along(target, sampling, request.prompt + plain.tokens[:position], rivals[:1])
    best, second = logits.topk(2).values.tolist()
    found = {"position": position, "logit_gap": best - second, "near_tie": False}
    if len(rivals) < 2:  # one answer stopped early
        return found

    generator = torch.Generator().manual_seed(0)
    nudges = (2 * torch.rand(NUDGES, len(logits), generator=generator) - 1).to(logits.device)
    nudges[:2] = -1
    nudges[[0, 1], rivals] = 1
    moved = logits + nudges * rounding(target.dtype) * logits.abs().max()
    winners = moved.argmax(dim=-1)
    if sampling.temperature:
        place = nudges.new_tensor([[len(request.prompt) + position]], dtype=torch.long)
        keys = noise_keys(place.new_tensor([request.seed % 2**63]), place)[0]
        winners = draw(warp(moved, sampling), keys.expand(NUDGES), Stream.TARGET)
    return found | {"near_tie": set(rivals) <= set(winners.tolist())}
