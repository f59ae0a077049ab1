"""Sampling as a pure function of logits, seed, position and token id.

The noise is a hash, not a generator's stream, so it cannot depend on the draft, the batch or the
order of passes (Daliri et al., arXiv 2408.07978).
"""

from enum import IntEnum

import torch
from torch import Tensor

from blockdraft.config import Sampling


class Stream(IntEnum):
    """Independent kinds of noise at one position."""

    TARGET = 1
    DRAFT = 2
    ACCEPT = 3


def shift(bits: Tensor, count: int) -> Tensor:
    """A logical right shift of int64 values."""
    return (bits >> count).bitwise_and_((1 << 64 - count) - 1)


def mix(state: Tensor, counter: Tensor) -> Tensor:
    """SplitMix64's output number `counter` from `state`, in wrapping int64 arithmetic."""
    bits = state + (counter + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits.bitwise_xor_(shift(bits, 30)).mul_(0xBF58476D1CE4E5B9 - 2**64)
    bits.bitwise_xor_(shift(bits, 27)).mul_(0x94D049BB133111EB - 2**64)
    return bits.bitwise_xor_(shift(bits, 31))


def noise_keys(seeds: Tensor, positions: Tensor) -> Tensor:
    """[batch], [batch, width] -> [batch, width]"""
    return mix(mix(seeds, torch.zeros_like(seeds))[:, None], positions)


def uniform(keys: Tensor, stream: Stream, tokens: Tensor) -> Tensor:
    """fp64 noise strictly between 0 and 1. [..], [.., k] -> [.., k]"""
    bits = mix(mix(keys, torch.full_like(keys, int(stream)))[..., None], tokens)
    return shift(bits, 12).double().add_(0.5).mul_(2.0**-52)


def draw(scores: Tensor, keys: Tensor, stream: Stream, tokens: Tensor | None = None) -> Tensor:
    """An index drawn from softmax(scores), whose columns are `tokens`. [.., k] -> [..]"""
    if tokens is None:
        tokens = torch.arange(scores.shape[-1], device=scores.device)
    return (scores - uniform(keys, stream, tokens).log_().neg_().log_()).argmax(dim=-1)


def warp(logits: Tensor, sampling: Sampling) -> Tensor:
    """Apply temperature, top-k and top-p, in transformers' order. [.., k] -> [.., k]"""
    scores = logits.double()
    scores = (scores - scores.amax(dim=-1, keepdim=True)) / sampling.temperature
    count = scores.shape[-1]
    if 0 < sampling.top_k < count:
        floor = scores.topk(sampling.top_k).values[..., -1:]
        scores = scores.masked_fill(scores < floor, -torch.inf)
        count = sampling.top_k
    if sampling.top_p < 1:
        ranked = scores.topk(count).values
        mass = (ranked - scores.logsumexp(dim=-1, keepdim=True)).exp().cumsum(dim=-1)
        last = (mass[..., :-1] < sampling.top_p).sum(dim=-1, keepdim=True)
        scores = scores.masked_fill(scores < ranked.gather(-1, last), -torch.inf)
    return scores
