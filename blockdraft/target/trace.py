"""What a draft learns from: the target's features and its likeliest next tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blockdraft.target.adapter import Target

TOP_TOKENS = 8
LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**28}


class Trace(NamedTuple):
    features: Tensor  # [positions, taps * hidden]
    top_ids: Tensor  # [rows, TOP_TOKENS]; the row at position p predicts token p + 1
    top_logits: Tensor  # [rows, TOP_TOKENS]

    @classmethod
    def of(cls, features: Tensor, logits: Tensor) -> "Trace":
        """Features are rounded to bf16 here, so that live and cached ones are alike."""
        top = logits.topk(min(TOP_TOKENS, logits.shape[-1]))
        return cls(features.bfloat16(), top.indices, top.values.float())

    @classmethod
    def join(cls, parts: Sequence["Trace"]) -> "Trace":
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def top_tokens(target: Target, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The likeliest ids and their logits, a chunk of rows at a time. [rows, hidden]"""
    vocabulary = target.shape.vocab_size
    chunks = hidden.split(max(1, LOGITS_PER_CHUNK[target.device.type] // vocabulary))
    tops = [target.logits(chunk).topk(min(count, vocabulary)) for chunk in chunks]
    return torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops]).float()


@torch.no_grad()
def traces(
    target: Target, wanted: Sequence[tuple[Tensor, Tensor]], taps: tuple[int, ...]
) -> list[Trace]:
    """For each pair of ids and sorted rows: features up to the last row, and the rows' tokens."""
    if not wanted:
        return []
    needed = [ids[: rows[-1] + 1] for ids, rows in wanted]
    chunks = target.prefill(pad_sequence(needed, batch_first=True).to(target.device), 0, None, taps)
    parts = zip(*((hidden, features.bfloat16()) for _, hidden, features in chunks), strict=True)
    hidden, features = (torch.cat(tensors, dim=1) for tensors in parts)
    return [
        Trace(features[n, : len(needed[n])], *top_tokens(target, hidden[n, rows], TOP_TOKENS))
        for n, (_, rows) in enumerate(wanted)
    ]
