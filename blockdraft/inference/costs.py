"""What a step costs on the device at hand, by the count of tokens that it verifies."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from blockdraft.inference.rules import OPEN
from blockdraft.inference.step import Row, Stepper
from blockdraft.inference.tree import Tree

WIDTHS = (1, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 48, 64)
GRAPHED_WIDTHS = (1, 4, 16, 32, 64)  # few, as each takes a recording
MEASURED = (1, 4, 8, 12, 16, 24, 32, 64, 128, 256, 512)  # tokens
DEAREST = 2.5  # times a plain step; past it, time grows in a straight line
CONTEXT = 192


@dataclass(frozen=True)
class Costs:
    tokens: tuple[int, ...]
    seconds: tuple[float, ...]
    draft_seconds: float  # for one row
    block_size: int
    widths: tuple[int, ...] = WIDTHS  # to choose from

    @classmethod
    def measure(cls, stepper_for: Callable[[int, int], Stepper], block_size: int) -> "Costs":
        """Time real steps on made-up trees, in rounds, so that a busy moment misleads less."""
        steppers: dict[int, Stepper] = {}

        def timed(tokens: int, drafting: bool = False) -> float:
            width = min(tokens, WIDTHS[-1])
            if (rows := tokens // width) not in steppers:
                steppers[rows] = stepper_for(rows, CONTEXT + WIDTHS[-1])
            trees, times = [Tree([0, *[OPEN] * (width - 1)], [0] * width)] * rows, []
            for _ in range(3 if steppers[rows].graphs else 1):  # warm up, record, replay
                begun = time.perf_counter()
                steppers[rows].step(trees, [Row(CONTEXT, 0, block_size)] * rows, width, drafting)
                times.append(time.perf_counter() - begun)
            return min(times)

        timed(1, drafting=True)  # a kernel's first call is slow
        seconds = [timed(1)]
        while len(seconds) < len(MEASURED) and seconds[-1] <= DEAREST * seconds[0]:
            seconds.append(timed(MEASURED[len(seconds)]))
        tokens = MEASURED[: len(seconds)]
        seconds = [min(first, timed(count)) for count, first in zip(tokens, seconds, strict=True)]
        plain, drafted = np.array([(timed(1), timed(1, drafting=True)) for _ in range(5)]).T
        draft = max(0, float(np.median(drafted / plain)) - 1) * plain.min()
        rising = accumulate(reversed([min(seconds[0], *plain), *seconds[1:]]), min)
        widths = GRAPHED_WIDTHS if steppers[1].graphs else WIDTHS
        return cls(tokens, tuple(rising)[::-1], draft, block_size, widths)

    def step(self, tokens: int) -> float:
        slope = (self.seconds[-1] - self.seconds[0]) / (self.tokens[-1] - 1)
        beyond = slope * max(0, tokens - self.tokens[-1])
        return float(np.interp(tokens, self.tokens, self.seconds)) + beyond

    def draft(self, rows: int) -> float:
        return self.draft_seconds * self.step(rows * self.block_size) / self.step(self.block_size)
