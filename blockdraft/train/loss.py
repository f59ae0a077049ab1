"""Distillation from the target's likeliest tokens, a chunk of slots at a time."""

from collections.abc import Callable
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, rms_norm

from blockdraft.data.batches import Anchored

TEACHER_TEMPERATURE = 0.5  # sharpened, since a guess is accepted for being the first choice
LOGITS_PER_CHUNK = {"cpu": 2**20, "cuda": 2**27}


def slot_weights(guesses: int, decay: float = 1.0) -> Tensor:
    """Later guesses count only if earlier ones stand, so they weigh less (the DFlash paper)."""
    gamma = 1 + 3 * (guesses + 1) / 8
    return torch.exp(-decay * torch.arange(guesses) / gamma)


def total_weight(items: list[Anchored], weights: Tensor) -> float:
    """Of all guesses that lie within their answers."""
    total = 0.0
    for item in items:
        _, trained = item.logit_positions(guesses=len(weights))
        total += float((trained * weights).sum())
    return total


def soft_labels(top_ids: Tensor, top_logits: Tensor, shortlist: Tensor) -> tuple[Tensor, Tensor]:
    """The target's likeliest tokens as indices into the sorted shortlist, and their
    probabilities. A token that the shortlist lacks gets none. [slots, top] each"""
    labels = torch.searchsorted(shortlist, top_ids).clamp(max=len(shortlist) - 1)
    probabilities = (top_logits / TEACHER_TEMPERATURE).softmax(dim=-1)
    return labels, probabilities * (shortlist[labels] == top_ids)


def squared_errors(predicted: Tensor, features: Tensor) -> Tensor:
    """Each row's mean, against the normed features. [rows, hidden] twice"""
    errors = predicted.float() - rms_norm(features.float(), features.shape[-1:], eps=1e-6)
    return errors.square().mean(dim=-1)


def confidence_errors(
    log_odds: Tensor, guesses: Tensor, labels: Tensor, probabilities: Tensor
) -> Tensor:
    """Each slot's cross-entropy against the teacher's probability of the draft's guess, which is
    how often that guess would be accepted. [slots] twice, then [slots, top] twice"""
    accepted = (probabilities * (labels == guesses[:, None])).sum(dim=-1)
    return binary_cross_entropy_with_logits(log_odds, accepted, reduction="none")


def cross_entropy(logits: Tensor, labels: Tensor, mass: Tensor) -> Tensor:
    """Summed over rows, against `mass` on `labels`. [rows, vocabulary], [rows, top] twice"""
    log_probabilities = logits.float().log_softmax(dim=-1)
    if not torch.compiler.is_compiling():
        return -(log_probabilities.gather(-1, labels) * mass).sum()
    # A gather's gradient is scattered into a matrix of zeros. Comparisons fuse, and need none.
    tokens = torch.arange(logits.shape[-1], device=logits.device)
    by_label = zip(labels.split(1, dim=-1), mass.split(1, dim=-1), strict=True)
    spread = sum(torch.where(tokens == label, share, 0) for label, share in by_label)
    return -(log_probabilities * spread).sum()


class ChunkedSum(torch.autograd.Function):
    """The sum of `term` over chunks of rows, with each chunk's gradient taken on the spot.

    No chunk's logits outlive it, and unlike with checkpointing none is computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any, term: Callable[..., Tensor], size: int, shared: Tensor, *rows: Tensor
    ) -> Tensor:
        total = shared.new_zeros((), dtype=torch.float32)
        shared_gradient = torch.zeros_like(shared, dtype=torch.float32)
        row_gradients = [torch.zeros_like(tensor) for tensor in rows]
        for start in range(0, len(rows[0]), size):
            chunk = slice(start, start + size)
            inputs = [shared, *(tensor[chunk] for tensor in rows)]
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            with torch.enable_grad():
                value = term(chunk, *inputs)
            first, *others = torch.autograd.grad(value, inputs, materialize_grads=True)
            total += value.detach()
            shared_gradient += first
            for gradient, part in zip(row_gradients, others, strict=True):
                gradient[chunk] = part
        ctx.save_for_backward(shared_gradient.to(shared.dtype), *row_gradients)
        return total

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(gradient * outer[0] for gradient in ctx.saved_tensors)


def mean_cross_entropy(
    logits: Tensor, queries: Tensor, keys: Tensor, labels: Tensor, mass: Tensor
) -> tuple[Tensor, Tensor]:
    """Half on the plain logits, and half on the logits with the head's scores. Also each guess."""
    if not queries.shape[1]:
        return cross_entropy(logits, labels, mass), logits.argmax(dim=-1)
    scored = torch.addmm(logits, queries, keys.T)
    losses = [cross_entropy(each, labels, mass) for each in (logits, scored)]
    return torch.stack(losses).mean(), scored.argmax(dim=-1)


def scored_cross_entropy(
    logits: Tensor, queries: Tensor, keys: Tensor, labels: Tensor, mass: Tensor
) -> tuple[Tensor, Tensor]:
    """For a head that scores every token, so that the plain logits need not pick candidates."""
    scored = torch.addmm(logits, queries, keys.T)
    return cross_entropy(scored, labels, mass), scored.argmax(dim=-1)


def distillation_loss(
    chunk_loss: Callable[..., tuple[Tensor, Tensor]],
    hidden: Tensor,
    queries: Tensor,
    keys: Tensor,
    labels: Tensor,
    mass: Tensor,
    chunk_rows: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss and each guess, from `chunk_loss`, which takes these five for some of the rows.

    hidden [rows, hidden]; the head's queries [rows, rank] and keys [vocabulary, rank], of rank 0
    without a head; labels and their weighted mass [rows, top].
    """
    guesses = torch.zeros_like(labels[:, 0])

    def term(chunk: slice, keys: Tensor, hidden: Tensor, queries: Tensor) -> Tensor:
        loss, guesses[chunk] = chunk_loss(hidden, queries, keys, labels[chunk], mass[chunk])
        return loss

    size = chunk_rows or rows_per_chunk(len(hidden), len(keys), hidden.device)
    return ChunkedSum.apply(term, size, keys, hidden, queries), guesses


def rows_per_chunk(rows: int, vocabulary: int, device: torch.device) -> int:
    """Chunks are of one size where they can be, since each size is compiled anew."""
    most = max(1, LOGITS_PER_CHUNK[device.type] // vocabulary)
    return ceil(rows / ceil(rows / most))
