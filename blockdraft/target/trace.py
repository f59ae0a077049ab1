"""What a draft learns from: the target's features and its likeliest next tokens."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blockdraft.devices import send
from blockdraft.target.adapter import Target, device_kind, shape_logits
from blockdraft.target.packing import pack, side_by_side
from blockdraft.target.top import largest

TOP_TOKENS = 8
LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**28}
MOST_PADDING = 0.15  # of a GPU's pass over rows, as a share of its tokens


class Trace(NamedTuple):
    features: Tensor  # [positions, taps * hidden]
    top_ids: Tensor  # [positions, TOP_TOKENS]; position p predicts token p + 1
    top_logits: Tensor  # [positions, TOP_TOKENS]

    @classmethod
    def of(cls, target: Target, features: Tensor, hidden: Tensor, logits: Tensor) -> "Trace":
        """Features are rounded to bf16 here, so that live and cached ones are alike."""
        return cls(features.bfloat16(), *teacher_tokens(target, hidden, logits))

    def of_row(self, row: int) -> "Trace":
        """From a trace with a batch axis. A copy, which outlives the batch and a graph's replay."""
        return Trace(*(tensor[row].clone() for tensor in self))

    def on_host(self) -> "Trace":
        return Trace(*(tensor.cpu() for tensor in self))

    @classmethod
    def join(cls, parts: Sequence["Trace"]) -> "Trace":
        return cls(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def teacher_tokens(target: Target, hidden: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The likeliest ids, and their logits in fp32. [.., hidden], [.., vocabulary]

    From 16 on, bf16 has steps of 0.125, which is 28% in odds once the loss has sharpened them. So
    these few logits are computed again.
    """
    values, ids = largest(logits, TOP_TOKENS)
    if logits.dtype != torch.bfloat16:
        return ids, values.float()
    exact = (target.lm_head_weight[ids] * hidden.float()[..., None, :]).sum(dim=-1)
    if target.lm_head_bias is not None:
        exact += target.lm_head_bias[ids]
    exact = shape_logits(exact, target.shape.output_multiplier, target.shape.softcap)
    values, order = exact.sort(dim=-1, descending=True, stable=True)
    return ids.gather(-1, order), values


def in_chunks(target: Target, hidden: Tensor) -> Sequence[Tensor]:
    """Of which each has few enough logits to hold."""
    logits = LOGITS_PER_CHUNK[device_kind(target.device)]
    return hidden.split(max(1, logits // target.shape.vocab_size))


def top_of_teacher(target: Target, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """[positions, hidden] -> ids and logits, each [positions, TOP_TOKENS]"""
    chunks = in_chunks(target, hidden)
    found = (teacher_tokens(target, chunk, target.logits(chunk)) for chunk in chunks)
    ids, values = zip(*found, strict=True)
    return torch.cat(ids), torch.cat(values)


@torch.no_grad()
def traces(
    target: Target, wanted: Sequence[tuple[Tensor, Tensor]], taps: tuple[int, ...]
) -> list[Trace]:
    """For each pair of ids and sorted positions: features up to the last, and logits at each.

    Both are on the CPU. On a GPU nothing here waits for the device, unless the target is sharded.
    """
    if not wanted:
        return []
    needed = [(ids[: positions[-1] + 1], positions) for ids, positions in wanted]
    if target.is_flat:
        return packed_traces(target, needed, taps)
    groups = [list(range(len(needed)))]
    if target.device.type != "cpu" and not target.sharded:
        groups = list(of_like_length([len(ids) for ids, _ in needed]))
    found: dict[int, Trace] = {}
    for group in groups:
        made = padded_traces(target, [needed[index] for index in group], taps)
        found.update(zip(group, made, strict=True))
    return [found[index] for index in range(len(needed))]


def packed_traces(
    target: Target, needed: list[tuple[Tensor, Tensor]], taps: tuple[int, ...]
) -> list[Trace]:
    """In one pass, whose activations take less memory than a KV cache for chunks would."""
    pieces = side_by_side([ids for ids, _ in needed])
    ids, span = pack(pieces, sum(len(piece.ids) for piece in pieces), target.device)
    hidden, features = target(ids, span, None, taps)
    features = features[0].bfloat16()

    places = [piece.first_slot + own for piece, (_, own) in zip(pieces, needed, strict=True)]
    top = top_of_teacher(target, hidden[0, send(torch.cat(places), target.device)])
    top_ids, top_logits = (each.split([len(own) for own in places]) for each in top)
    return [
        Trace(features.narrow(0, piece.first_slot, len(piece.ids)), top_ids[n], top_logits[n])
        for n, piece in enumerate(pieces)
    ]


def padded_traces(
    target: Target, needed: list[tuple[Tensor, Tensor]], taps: tuple[int, ...]
) -> list[Trace]:
    padded = send(pad_sequence([ids for ids, _ in needed], batch_first=True), target.device)
    hidden_chunks = []
    feature_chunks = []
    for _, hidden, features in target.prefill(padded, 0, None, taps):
        hidden_chunks.append(hidden)
        feature_chunks.append(features.bfloat16())
    hidden = torch.cat(hidden_chunks, dim=1)
    features = torch.cat(feature_chunks, dim=1)

    found = []
    for row, (ids, positions) in enumerate(needed):
        top = top_of_teacher(target, hidden[row, send(positions, target.device)])
        found.append(Trace(features[row, : len(ids)], *top))
    return found


def of_like_length(lengths: list[int]) -> Iterator[list[int]]:
    """Groups of indices that can share a pass with little padding."""
    group: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        tokens = lengths[index] + sum(lengths[each] for each in group)
        if (len(group) + 1) * lengths[index] > (1 + MOST_PADDING) * tokens:
            yield group
            group = []
        group.append(index)
    yield group
