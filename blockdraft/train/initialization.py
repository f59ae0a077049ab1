"""A student before its first step: aids that fit the data, and new or inherited weights."""

from collections.abc import Sequence
from math import ceil

import torch
from torch import Tensor

from blockdraft import ranks
from blockdraft.config import DEFAULT_LENGTH
from blockdraft.data.domains import Mixture
from blockdraft.data.features import Features
from blockdraft.data.shards import Sample
from blockdraft.draft.network import Draft
from blockdraft.draft.roles import CODEBOOKS, Role
from blockdraft.train.codebook import whiten
from blockdraft.train.recency import set_recency_heads
from blockdraft.train.student import Student

CALIBRATION_SAMPLES = 8
CALIBRATION_ROWS = 256  # of each
COUNTED_SAMPLES = 20_000


@torch.no_grad()
def initialize(
    student: Student,
    samples: Sequence[Sample],
    features: Features,
    init: Draft | None = None,
    recency_share: float = 0.0,
    max_length: int = DEFAULT_LENGTH,
) -> None:
    """With `init`, the student then computes what that draft does. All ranks call it together."""
    draft = student.draft
    counts = token_counts(samples, draft.config.vocab_size)
    calibration = [samples[index] for index in evenly_spaced(samples, CALIBRATION_SAMPLES)]
    rows = [feature_rows(sample, features) for sample in calibration]
    # Features have outlier channels, so each is divided by its RMS.
    ranks.broadcast(student.feature_scale.copy_(inverse_rms(rows)))
    if student.embedding is not None:
        centre, whitening = whiten(student.target.embedding, counts)
        ranks.broadcast(student.embedding.centre.copy_(centre))
        ranks.broadcast(student.embedding.whitening.copy_(whitening))

    if init is None:
        for kernel in draft.parameters_with(Role.KERNEL).values():
            # Before a sublayer, each slot adds the one before it: the first guess sees the anchor.
            before_sublayer, _ = kernel
            before_sublayer[1] = 1  # at a lag of one
        if recency_share:
            scaled = torch.cat(rows) * student.feature_scale
            tokens = torch.cat([sample.ids for sample in calibration]).to(scaled.device)
            table = student.target.embedding
            set_recency_heads(draft, table, scaled, tokens, recency_share, max_length)
            for weight in draft.parameters():
                ranks.broadcast(weight.data)
    else:
        covered = inherit(student, init)
        counts = 2 * counts + covered  # among equally common tokens, the learned ones go first

    set_shortlist(student, counts)


def refresh_shortlist(student: Student, data: Mixture) -> None:
    """For a later round, whose new answers may use tokens that the loss has left out so far."""
    frequencies = torch.zeros(student.draft.config.vocab_size, dtype=torch.float64)
    for samples, quota in zip(data.domains, data.quotas, strict=True):
        counts = token_counts(samples, len(frequencies))
        frequencies += quota * counts / counts.sum()
    frequencies[student.shortlist.cpu()] += 1e-12  # among equally common tokens, the learned ones
    if student.covered is not None:
        student.covered[student.shortlist] = True
    set_shortlist(student, frequencies)


def set_shortlist(student: Student, counts: Tensor) -> None:
    """The commonest of the tokens that the draft can guess."""
    tokens = torch.arange(len(counts), device=student.target.device)
    counts = counts.where(student.draft.rows_of(tokens).cpu() >= 0, -1)
    commonest = counts.argsort(descending=True, stable=True)[: len(student.shortlist)]
    student.shortlist.copy_(commonest.sort().values)
    student.lm_head_weight = None  # the next loss gathers the new rows


def inherit(student: Student, init: Draft) -> Tensor:
    """Copy a draft's weights. Returns which tokens it has learned. [vocabulary]"""
    draft = student.draft
    device = student.target.device
    weights = {name: weight.detach().float() for name, weight in init.named_parameters()}
    weights["fc.weight"] = weights["fc.weight"] / student.feature_scale.cpu()
    for name, weight in draft.named_parameters():
        if name in weights:  # a head or convolutions that it lacks start by doing nothing
            weight.copy_(weights[name])
    student.take_frozen(init.frozen_tensors())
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


def feature_rows(sample: Sample, features: Features) -> Tensor:
    """At evenly spaced positions, from the first on. [positions, taps * hidden]"""
    last_row = torch.tensor([len(sample.ids) - 2])
    with features.target.with_dummy_forwards():
        (trace,) = features.get([(sample, last_row)])
    return trace.features[:: ceil(len(trace.features) / CALIBRATION_ROWS)].float()


def inverse_rms(features: list[Tensor]) -> Tensor:
    """Of each channel, over the rows of some samples."""
    # The first position is an attention sink, with values far beyond all others'.
    squares = [(rows[1:] if len(rows) > 1 else rows).square().mean(dim=0) for rows in features]
    mean = torch.stack(squares).mean(dim=0)
    return (mean + 1e-4 * mean.median() + 1e-12).rsqrt()
