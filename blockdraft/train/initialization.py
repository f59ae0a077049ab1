"""A student before its first step: aids that fit the data, and new or inherited weights."""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.draft.roles import CODEBOOKS, Role
from blockdraft.train.codebook import whiten
from blockdraft.train.student import Student

CALIBRATION_SAMPLES = 8
COUNTED_SAMPLES = 20_000


@torch.no_grad()
def initialize(
    student: Student, samples: Sequence[Sample], features: Features, init: Draft | None = None
) -> None:
    """With `init`, the student then computes what that draft does. All ranks call it together."""
    draft = student.draft
    counts = token_counts(samples, draft.config.vocab_size)
    # Features have outlier channels, so each is divided by its RMS.
    ranks.broadcast(student.feature_scale.copy_(inverse_rms(samples, features)))
    if student.embedding is not None:
        centre, whitening = whiten(student.target.embedding, counts)
        ranks.broadcast(student.embedding.centre.copy_(centre))
        ranks.broadcast(student.embedding.whitening.copy_(whitening))

    if init is None:
        for kernel in draft.parameters_with(Role.KERNEL).values():
            # Before a sublayer, each slot adds the one before it: the first guess sees the anchor.
            before_sublayer, _ = kernel
            before_sublayer[1] = 1  # at a lag of one
    else:
        covered = inherit(student, init)
        counts = 2 * counts + covered  # among equally common tokens, the learned ones go first

    commonest = counts.argsort(descending=True, stable=True)[: len(student.shortlist)]
    student.shortlist.copy_(commonest.sort().values)


def inherit(student: Student, init: Draft) -> Tensor:
    """Copy a draft's weights. Returns which tokens it has learned. [vocabulary]"""
    draft = student.draft
    device = student.target.device
    weights = {name: weight.detach().float() for name, weight in init.named_parameters()}
    weights["fc.weight"] = weights["fc.weight"] / student.feature_scale.cpu()
    for name, weight in draft.named_parameters():
        if name in weights:  # a head or convolutions that it lacks start by doing nothing
            weight.copy_(weights[name])
    for name in init.modules_with(*CODEBOOKS):
        student.codebooks[name].base = weights[f"{name}.weight"].to(device)
        student.codebooks[name].projection.weight.zero_()
    for name, weight in student.named_parameters():
        student.initial_rms[name] = weight.square().mean().sqrt()

    covered = torch.ones(draft.config.vocab_size, dtype=torch.bool)
    if init.shortlist:
        covered = torch.zeros_like(covered).index_fill(0, torch.tensor(init.shortlist), True)
    student.covered = covered.to(device)
    return covered


def evenly_spaced(samples: Sequence[Sample], most: int) -> range:
    return range(0, len(samples), ceil(len(samples) / most))


def token_counts(samples: Sequence[Sample], vocabulary: int) -> Tensor:
    """How often each token stands in an answer."""
    counts = torch.zeros(vocabulary, dtype=torch.long)
    for index in evenly_spaced(samples, COUNTED_SAMPLES):
        sample = samples[index]
        answer = sample.ids[sample.start :]
        counts.index_add_(0, answer, torch.ones_like(answer))
    return counts


def inverse_rms(samples: Sequence[Sample], features: Features) -> Tensor:
    """Of each channel of the features."""
    squares = []
    for index in evenly_spaced(samples, CALIBRATION_SAMPLES):
        sample = samples[index]
        last_row = torch.tensor([len(sample.ids) - 2])
        with features.target.with_dummy_forwards():
            (trace,) = features.get([(sample, last_row)])
        # The first position is an attention sink, with values far beyond all others'.
        rows = trace.features[1:] if len(trace.features) > 1 else trace.features
        squares.append(rows.float().square().mean(dim=0))
    mean = torch.stack(squares).mean(dim=0)
    return (mean + 1e-4 * mean.median() + 1e-12).rsqrt()
