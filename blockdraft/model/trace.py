"""What a draft learns from: the target's features and its likeliest next tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blockdraft.model.cache import Span
from blockdraft.model.target import Target

TOP_TOKENS = 8
LOGITS_PER_CHUNK = 2**23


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


@torch.no_grad()
def trace(target: Target, ids: Tensor, rows: Tensor, taps: tuple[int, ...]) -> Trace:
    """Run the target up to the last of the sorted `rows`, and apply its head to those alone."""
    length = int(rows[-1]) + 1
    span = Span.at(0, [0], length, target.device)
    hidden, features = target(ids[None, :length].to(target.device), span, None, taps)
    chunks = rows.split(max(1, LOGITS_PER_CHUNK // target.shape.vocab_size))
    return Trace.join(
        [
            Trace.of(features[0, : 0 if index else length], target.logits(hidden[0, chunk]))
            for index, chunk in enumerate(chunks)
        ]
    )
