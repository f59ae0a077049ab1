"""What an eval learns of one prompt. Every figure is a sum over such records."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from blockdraft.data.loops import loops
from blockdraft.data.shards import Sample
from blockdraft.eval.results import Difference
from blockdraft.inference.sequence import Sequence


class Timing(NamedTuple):
    answer: Sequence
    seconds: float


@dataclass
class Answered:
    answer: Sequence  # with the passes of the draft's chain
    baselines: dict[str, list[int]] = field(default_factory=dict)  # the tokens of each pass
    is_seen: bool | None = None  # whether the draft trained on the prompt, if that is known
    # If it was timed, by the way of decoding: chain, tree, tree_without_draft and plain.
    timings: dict[str, Timing] = field(default_factory=dict)
    differences: dict[str, Difference | None] = field(default_factory=dict)  # from plain decoding
    # If it was replayed:
    agreeing: list[bool] = field(default_factory=list)  # probed tokens: the target's first choice?
    is_cut: bool = False

    @property
    def sample(self) -> Sample:
        return Sample(torch.tensor(self.answer.ids), len(self.answer.request.prompt))

    @property
    def loops(self) -> bool:
        return loops(self.answer.tokens)
