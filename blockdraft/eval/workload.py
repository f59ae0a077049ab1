"""Made-up prompts and answers of mixed lengths, to run `prepare` on a target that cannot talk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from blockdraft.budget import Budget
from blockdraft.config import FeatureSettings, Sampling
from blockdraft.data.answers import TargetAnswerer
from blockdraft.data.features import Features
from blockdraft.data.prepare import Examples, Preparation
from blockdraft.data.shards import Manifest, Sample
from blockdraft.formats.dflash import Origin
from blockdraft.inference.sequence import Request
from blockdraft.sources.example import Conversation, Example
from blockdraft.target.adapter import Target

# Lengths are log-normal, as in a chat service: many short prompts, and a few very long ones.
PROMPT_MEDIAN = 160
PROMPT_SIGMA = 1.2
LONGEST_PROMPT = 3072
ANSWER_MEDIAN = 400
ANSWER_SIGMA = 0.8


class Lengths(NamedTuple):
    prompts: list[int]
    answers: list[int]  # before any limit

    @classmethod
    def mixed(cls, count: int, scale: float = 1.0) -> "Lengths":
        random = np.random.default_rng(0)
        prompts = random.lognormal(np.log(PROMPT_MEDIAN), PROMPT_SIGMA, count)
        answers = random.lognormal(np.log(ANSWER_MEDIAN), ANSWER_SIGMA, count)
        prompts = prompts.clip(max=LONGEST_PROMPT)
        return cls(*((each * scale + 2).astype(int).tolist() for each in (prompts, answers)))


@dataclass
class MadeUp:
    """It stands in for both the examples and their encoder. An example's turn is its index."""

    lengths: Lengths
    vocabulary: int
    max_new_tokens: int
    sampling: Sampling

    def __post_init__(self) -> None:
        self.max_length = max(self.lengths.prompts) + self.max_new_tokens
        self.answer_lengths: dict[bytes, int] = {}

    def take(self, start: int, count: int) -> list[tuple[Example, bool]]:
        conversation = Conversation([], where="a made-up prompt", group="")
        indexes = range(len(self.lengths.prompts))[start : start + count]
        return [(Example(conversation, index), False) for index in indexes]

    def encode(self, example: Example, held_out: bool = False) -> Sample:
        index = example.turn
        ids = np.random.default_rng(index).integers(
            self.vocabulary, size=self.lengths.prompts[index]
        )
        self.answer_lengths[ids.tobytes()] = self.lengths.answers[index]
        return Sample(torch.from_numpy(ids), len(ids))

    def answer_limit(self, sample: Sample) -> int:
        return self.max_new_tokens

    def request(self, sample: Sample) -> Request:
        """The engine learns of the answer's length only when it ends, as with an end token."""
        length = self.answer_lengths[sample.ids.numpy().tobytes()]
        return Request(
            sample.prompt, self.max_new_tokens, self.sampling, lambda tokens: len(tokens) >= length
        )

    def answered(self, sample: Sample, tokens: list[int]) -> Sample:
        ids = torch.cat([sample.ids, torch.tensor(tokens)])
        return Sample(ids, sample.start, cut=len(tokens) == self.max_new_tokens)


def prepare_made_up(
    target: Target,
    lengths: Lengths,
    max_new_tokens: int,
    batch_size: int,
    sampling: Sampling,
    folder: Path,
) -> Manifest:
    """The real chunks, regeneration and shards. Only the text is made up."""
    made_up = cast(Any, MadeUp(lengths, target.shape.vocab_size, max_new_tokens, sampling))
    features = Features(target, (), [folder / "features"], FeatureSettings("live"))
    answerer = TargetAnswerer(made_up, features, batch_size)
    manifest = Manifest(Origin(target.identity), {})
    examples = Examples(len(lengths.prompts), "made up", made_up)
    Preparation(folder, manifest, examples, made_up, answerer, batch_size).run(Budget(None))
    return manifest
