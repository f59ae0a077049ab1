"""What a draft learns from: the target's features and its likeliest next tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blockdraft.target.adapter import Target
from blockdraft.target.top import largest

TOP_TOKENS = 8
LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**28}


class Trace(NamedTuple):
    features: Tensor  # [positions, taps * hidden]
    top_ids: Tensor  # [positions, TOP_TOKENS]; position p predicts token p + 1
    top_logits: Tensor  # [positions, TOP_TOKENS]

    @classmethod
    def of(cls, features: Tensor, logits: Tensor) -> "Trace":
        """Features are rounded to bf16 here, so that live and cached ones are alike."""
        values, ids = largest(logits, TOP_TOKENS)
        return cls(features.bfloat16(), ids, values.float())

    def of_row(self, row: int) -> "Trace":
        """From a trace with a batch axis."""
        return Trace(self.features[row], self.top_ids[row], self.top_logits[row])

    @classmethod
    def join(cls, parts: Sequence["Trace"]) -> "Trace":
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def top_tokens(target: Target, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The likeliest ids and their logits, a chunk at a time. [positions, hidden]"""
    vocabulary = target.shape.vocab_size
    chunks = hidden.split(max(1, LOGITS_PER_CHUNK[target.device.type] // vocabulary))
    values, ids = zip(*(largest(target.logits(chunk), count) for chunk in chunks), strict=True)
    return torch.cat(ids), torch.cat(values).float()


@torch.no_grad()
def traces(
    target: Target, wanted: Sequence[tuple[Tensor, Tensor]], taps: tuple[int, ...]
) -> list[Trace]:
    """For each pair of ids and sorted positions: features up to the last, and logits at each."""
    if not wanted:
        return []
    needed = [ids[: positions[-1] + 1] for ids, positions in wanted]
    padded = pad_sequence(needed, batch_first=True).to(target.device)
    hidden_chunks = []
    feature_chunks = []
    for _, hidden, features in target.prefill(padded, 0, None, taps):
        hidden_chunks.append(hidden)
        feature_chunks.append(features.bfloat16())
    hidden = torch.cat(hidden_chunks, dim=1)
    features = torch.cat(feature_chunks, dim=1)
    return [
        Trace(features[n, : len(needed[n])], *top_tokens(target, hidden[n, positions], TOP_TOKENS))
        for n, (_, positions) in enumerate(wanted)
    ]
