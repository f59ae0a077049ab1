"""What a step costs on the device at hand, by the tokens that it verifies and their context."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch

from blockdraft.config import Sampling
from blockdraft.inference.flat_runner import FlatRunner
from blockdraft.inference.proposer import Proposer
from blockdraft.inference.runner import ModelRunner
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.inference.tree import MAX_WIDTH, Tree
from blockdraft.inference.verification import PADDING
from blockdraft.target.adapter import Target, device_kind
from blockdraft.target.cache import Span

WIDTHS = (1, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 48, MAX_WIDTH)
GRAPHED_WIDTHS = (1, 4, 16, 32, MAX_WIDTH)  # few, as each takes a recording
MEASURED_TOKENS = (1, 4, 8, 12, 16, 24, 32, 64, 128, 256, 512)
MAX_COST_RATIO = 2.5  # over a plain step; past it, time grows in a straight line
CONTEXT = 192
# A second context, which shows what each further token adds. A CPU would take too long over it.
LONG_CONTEXT = {"cpu": 0, "cuda": 8192}
LONG_WIDTHS = (1, 16, MAX_WIDTH)


class ContextCost(NamedTuple):
    """The seconds that each token of context adds to a step, past the first `CONTEXT` of a row."""

    target: tuple[float, ...]  # at each of `LONG_WIDTHS`
    draft: float


@dataclass
class CostTable:
    tokens: tuple[int, ...]  # in a pass, over all rows
    seconds: tuple[float, ...]  # of a step with that many, without the draft
    draft_seconds: float  # for one row
    block_size: int
    widths: tuple[int, ...] = WIDTHS  # to choose from
    context: ContextCost | None = None
    known: dict[tuple[int, bool], dict[int, float]] = field(default_factory=dict)

    def by_width(self, rows: int, with_draft: bool, context_tokens: int = 0) -> dict[int, float]:
        """The seconds of a step, for each width. `context_tokens` counts over all rows."""
        if (rows, with_draft) not in self.known:
            draft = self._draft(rows) if with_draft else 0.0
            seconds = {width: self._step(rows * width) + draft for width in self.widths}
            self.known[rows, with_draft] = seconds
        seconds = self.known[rows, with_draft]
        further = context_tokens - rows * CONTEXT
        if self.context is None or further <= 0:
            return seconds
        slopes = np.interp(self.widths, LONG_WIDTHS, self.context.target)
        if with_draft:
            slopes += self.context.draft
        added = (further * slopes).tolist()
        return {width: seconds[width] + more for width, more in zip(seconds, added, strict=True)}

    def _step(self, tokens: int) -> float:
        slope = (self.seconds[-1] - self.seconds[0]) / (self.tokens[-1] - 1)
        beyond = slope * max(0, tokens - self.tokens[-1])
        return float(np.interp(tokens, self.tokens, self.seconds)) + beyond

    def _draft(self, rows: int) -> float:
        return self.draft_seconds * self._step(rows * self.block_size) / self._step(self.block_size)


def measure_costs(target: Target, proposer: Proposer | None, sampling: Sampling) -> CostTable:
    """Time real steps on made-up trees, in rounds, so that a busy moment misleads less."""
    block_size = 1 + proposer.guesses if proposer else 1
    runner = (FlatRunner if target.is_flat else ModelRunner)(target, proposer)

    def timed(tokens: int, propose: bool = False, context: int = CONTEXT) -> float:
        width = min(tokens, MAX_WIDTH)
        rows = tokens // width
        runner.reserve(rows, context + MAX_WIDTH)
        sequence = Sequence(Request([0] * (context + 1), block_size, sampling), block_size)
        tree = Tree([0] + [PADDING] * (width - 1), [0] * width)
        if runner.graphs:  # this records the step
            runner.decode([sequence] * rows, [tree] * rows, width, propose)
        begun = time.perf_counter()
        runner.decode([sequence] * rows, [tree] * rows, width, propose)
        return time.perf_counter() - begun

    timed(1, propose=True)  # a kernel's first call is slow
    seconds: dict[int, float] = {}
    for tokens in MEASURED_TOKENS:
        seconds[tokens] = timed(tokens)
        if seconds[tokens] > MAX_COST_RATIO * seconds[1]:
            break
    for tokens in seconds:
        seconds[tokens] = min(seconds[tokens], timed(tokens))

    plain, drafted = np.array([(timed(1), timed(1, propose=True)) for _ in range(5)]).T
    draft_seconds = max(0, float(np.median(drafted / plain)) - 1) * plain.min()
    seconds[1] = min(seconds[1], plain.min())
    # A narrower step can cost no more than a wider one.
    rising = list(accumulate(reversed(seconds.values()), min))[::-1]
    widths = GRAPHED_WIDTHS if runner.can_graph(1) else WIDTHS
    context = measure_context(target, timed)
    return CostTable(tuple(seconds), tuple(rising), draft_seconds, block_size, widths, context)


def measure_context(target: Target, timed: Callable[[int, bool, int], float]) -> ContextCost | None:
    """`timed` takes a width, whether to draft, and a context. None if no long context fits."""
    fitting = target.free_bytes() // (2 * target.probed.bytes_per_token())
    long = min(LONG_CONTEXT[device_kind(target.device)], target.shape.context_limit, fitting)
    if long < 2 * CONTEXT:
        return None

    def slope(width: int, propose: bool = False) -> float:
        far, near = (min(timed(width, propose, each) for _ in range(3)) for each in (long, CONTEXT))
        return max(0, far - near) / (long - CONTEXT)

    slopes = tuple(accumulate(map(slope, LONG_WIDTHS), max))
    return ContextCost(slopes, max(0, slope(1, propose=True) - slopes[0]))


@torch.no_grad()
def plain_pass_seconds(target: Target, rows: int) -> float:
    """Time one pass of the target over one token in each row, with no context."""
    ids = torch.zeros(rows, 1, dtype=torch.long, device=target.device)
    span = Span.at(0, [1] * rows, 1, target.device)
    cache = target.new_cache(rows, 2)
    times = []
    for _ in range(3):
        begun = time.monotonic()
        hidden, _ = target(ids, span, cache)
        target.logits(hidden).argmax(dim=-1).tolist()
        times.append(time.monotonic() - begun)
    return min(times)
