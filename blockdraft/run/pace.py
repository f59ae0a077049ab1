"""About how long an answer and a training step take, from their FLOPs and bytes.

The device's rates are measured in a moment, before any weight is loaded. The shares of them that
real work reaches are fitted to the default run on a CPU, and assumed on a GPU. So an estimate may
well be off by a factor of two.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from blockdraft.draft.config import DraftConfig
from blockdraft.target.loading import count_layer_weights
from blockdraft.target.shape import TargetShape
from blockdraft.train.state import Recipe

MATMUL_SIZE = {"cpu": 512, "cuda": 8192}
COPIED_BYTES = {"cpu": 2**24, "cuda": 2**29}
# The shares of a large matmul's FLOP/s, and of a copy's bandwidth, that are reached.
ANSWER_SHARE = {"cpu": 1.4, "cuda": 0.6}  # a CPU answers with packed weights, which are faster
TRAINING_SHARE = {"cpu": 0.75, "cuda": 0.55}
BANDWIDTH_SHARE = 0.7
LINK_SHARE = 0.125  # of a GPU's bandwidth, at which a sharded target's weights arrive
MUON_FLOPS = 10  # for each weight and each channel of the hidden size


@dataclass(frozen=True)
class Rates:
    """Of one device."""

    device: str
    flops: float  # each second, like the next
    bytes: float


@cache
def measure_rates(device: torch.device, dtype: torch.dtype) -> Rates:
    def fastest(work: Callable[[], object]) -> float:
        times = []
        for _ in range(5):
            begun = time.perf_counter()
            work()
            torch.get_device_module(device).synchronize(device)
            times.append(time.perf_counter() - begun)
        return min(times)

    size = MATMUL_SIZE[device.type]
    generator = torch.Generator(device).manual_seed(0)
    if device.type == "cpu":  # most would emulate bf16, and take minutes
        dtype = torch.float32
    matrix = torch.randn(size, size, generator=generator, dtype=dtype, device=device)
    source, copy = torch.zeros(2, COPIED_BYTES[device.type], dtype=torch.uint8, device=device)
    flops = 2 * size**3 / fastest(partial(torch.mm, matrix, matrix))
    bandwidth = 2 * len(source) / fastest(partial(copy.copy_, source))
    del matrix, source, copy
    torch.cuda.empty_cache()  # or they would count against the free memory
    return Rates(device.type, flops, bandwidth)


@dataclass(frozen=True)
class TargetCost:
    shape: TargetShape
    layer_weights: int
    used_weights: int  # of those, by one token: a mixture of experts leaves most idle
    value_bytes: int
    is_sharded: bool = False

    @classmethod
    def read(
        cls, name: str, shape: TargetShape, dtype: torch.dtype, is_sharded: bool
    ) -> "TargetCost":
        weights, used = count_layer_weights(name)
        return cls(shape, weights, used, dtype.itemsize, is_sharded)

    @property
    def head_weights(self) -> int:
        return self.shape.vocab_size * self.shape.hidden_size

    def flops(self, tokens: float, scored: float) -> float:
        """Of one sequence, with logits at `scored` positions."""
        shape = self.shape
        attention = 2 * tokens**2 * shape.layers * shape.heads * shape.head_dim
        return 2 * tokens * self.used_weights + attention + 2 * scored * self.head_weights


@dataclass(frozen=True)
class Lengths:
    """Of a typical sample, in tokens."""

    prompt: float
    answer: float


def answer_seconds(rates: Rates, target: TargetCost, lengths: Lengths, batch_size: int) -> float:
    """Each new token reads its own KV cache, and the weights once for its whole batch."""
    shape = target.shape
    flops = target.flops(lengths.prompt + lengths.answer, scored=lengths.answer)
    weights = (target.layer_weights + target.head_weights) / batch_size
    if target.is_sharded:
        weights /= LINK_SHARE
    context = lengths.prompt + lengths.answer / 2
    kv_cache = context * shape.cached_values
    read = lengths.answer * (weights + kv_cache) * target.value_bytes
    computing = flops / (ANSWER_SHARE[rates.device] * rates.flops)
    return computing + read / (BANDWIDTH_SHARE * rates.bytes)


def sequence_flops(config: DraftConfig, recipe: Recipe, weights: int, lengths: Lengths) -> float:
    """The draft's forward and backward on one sample. It trains this many `weights`."""
    hidden = config.hidden_size
    layers = len(config.windows)
    feature_weights = len(config.target_layer_ids) * hidden**2
    context_weights = 2 * layers * hidden * config.kv_heads * config.head_dim
    anchors = min(recipe.anchors, lengths.answer)
    slots = anchors * config.block_size
    length = lengths.prompt + lengths.answer
    context = min(length, recipe.context_share * length + 3 * anchors)
    return (
        context * (4 * feature_weights + 6 * context_weights)  # features need no gradient
        + 6 * slots * (weights - feature_weights)
        + 6 * slots * context * layers * config.heads * config.head_dim
        + 4 * slots * hidden * min(recipe.loss_vocabulary, config.vocab_size)  # nor does the head
    )


def step_seconds(
    rates: Rates,
    live_target: TargetCost | None,
    config: DraftConfig,
    recipe: Recipe,
    weights: int,
    lengths: Lengths,
    devices: int,
) -> float:
    """Without `live_target`, the features come from a cache."""
    each = sequence_flops(config, recipe, weights, lengths)
    if live_target is not None:
        scored = min(lengths.answer, recipe.anchors * config.guesses)
        each += live_target.flops(lengths.prompt + lengths.answer, scored)
    sequences = -(-recipe.global_batch // devices)  # on the busiest
    flops = sequences * each + MUON_FLOPS * config.hidden_size * weights / devices
    return flops / (TRAINING_SHARE[rates.device] * rates.flops)
