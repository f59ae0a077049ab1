"""What a step costs on the device at hand, by the count of tokens that it verifies."""

import time
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch

from blockdraft.config import Sampling
from blockdraft.inference.proposer import Proposer
from blockdraft.inference.runner import ModelRunner
from blockdraft.inference.sequence import Request, Sequence
from blockdraft.inference.tree import Tree
from blockdraft.inference.verification import PADDING
from blockdraft.target.adapter import Target
from blockdraft.target.cache import Span

MAX_WIDTH = 64
WIDTHS = (1, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 48, MAX_WIDTH)
GRAPHED_WIDTHS = (1, 4, 16, 32, MAX_WIDTH)  # few, as each takes a recording
MEASURED_TOKENS = (1, 4, 8, 12, 16, 24, 32, 64, 128, 256, 512)
MAX_COST_RATIO = 2.5  # over a plain step; past it, time grows in a straight line
CONTEXT = 192


@dataclass
class CostTable:
    tokens: tuple[int, ...]  # in a pass, over all rows
    seconds: tuple[float, ...]  # of a step with that many, without the draft
    draft_seconds: float  # for one row
    block_size: int
    widths: tuple[int, ...] = WIDTHS  # to choose from
    known: dict[tuple[int, bool], dict[int, float]] = field(default_factory=dict)

    def by_width(self, rows: int, with_draft: bool) -> dict[int, float]:
        """The seconds of a step, for each width."""
        if (rows, with_draft) not in self.known:
            draft = self._draft(rows) if with_draft else 0.0
            seconds = {width: self._step(rows * width) + draft for width in self.widths}
            self.known[rows, with_draft] = seconds
        return self.known[rows, with_draft]

    def _step(self, tokens: int) -> float:
        slope = (self.seconds[-1] - self.seconds[0]) / (self.tokens[-1] - 1)
        beyond = slope * max(0, tokens - self.tokens[-1])
        return float(np.interp(tokens, self.tokens, self.seconds)) + beyond

    def _draft(self, rows: int) -> float:
        return self.draft_seconds * self._step(rows * self.block_size) / self._step(self.block_size)


def measure_costs(target: Target, proposer: Proposer | None, sampling: Sampling) -> CostTable:
    """Time real steps on made-up trees, in rounds, so that a busy moment misleads less."""
    block_size = 1 + proposer.guesses if proposer else 1
    sequence = Sequence(Request([0] * (CONTEXT + 1), block_size, sampling), block_size)
    runner = ModelRunner(target, proposer)

    def timed(tokens: int, propose: bool = False) -> float:
        width = min(tokens, MAX_WIDTH)
        rows = tokens // width
        runner.reserve(rows, CONTEXT + MAX_WIDTH)
        tree = Tree([0] + [PADDING] * (width - 1), [0] * width)
        times = []
        for _ in range(3 if runner.graphs else 1):  # warm up, record, replay
            begun = time.perf_counter()
            runner.decode([sequence] * rows, [tree] * rows, width, propose)
            times.append(time.perf_counter() - begun)
        return min(times)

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
    return CostTable(tuple(seconds), tuple(rising), draft_seconds, block_size, widths)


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
