"""A request, and the sequence that the engine decodes for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
from torch import Tensor

from blockdraft.config import Sampling
from blockdraft.inference.lookup import NgramLookup
from blockdraft.inference.prediction import Prediction
from blockdraft.inference.proposer import Lattice
from blockdraft.inference.verification import Rule, rule_for
from blockdraft.target.trace import Trace

GREEDY = Sampling()


@lru_cache(maxsize=64)
def shared(rule: Rule) -> Rule:
    """Equal rules become one object, which is quick to compare at each step."""
    return rule


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = GREEDY
    stops: Callable[[list[int]], bool] | None = None  # whether the answer ends with these tokens
    prediction: list[int] | None = None  # what the answer may repeat; it affects only the speed
    cache_salt: str | None = None  # it shares prefixes only with requests that have the same

    @property
    def seed(self) -> int:
        return self.sampling.seed or 0

    @cached_property
    def prompt_array(self) -> np.ndarray:
        return np.array(self.prompt)

    @cached_property
    def rule(self) -> Rule:
        return shared(rule_for(self.sampling))


@dataclass(eq=False)
class Sequence:
    request: Request
    remaining_tokens: int  # that the request and the context limit still allow
    tokens: list[int] = field(default_factory=list)  # the answer so far
    produced: list[int] = field(default_factory=list)  # tokens from each verification pass
    finish_reason: Literal["stop", "length", "abort"] | None = None
    traces: list[Trace] = field(default_factory=list)  # one per pass, if the engine records them
    slots: range = range(0)  # its place in a flat KV cache
    arrival: int = 0  # its number among the engine's requests
    cached_tokens: int = 0  # of the prompt, that came from the prefix cache
    predicted_tokens: int = 0  # of the prediction, that were accepted as guesses
    prefilled: int | None = None  # the tokens that are done, until a chunked prefill ends
    # Of the tokens in the KV cache, in pieces, until the prefix cache takes them:
    features: list[Tensor] = field(default_factory=list)
    # The sources of its next guesses, while it runs:
    lattice: Lattice | None = None
    lookup: NgramLookup | None = None
    prediction: Prediction | None = None

    @property
    def rule(self) -> Rule:
        return self.request.rule

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def anchor_position(self) -> int:
        """The position of its last token, which the target has not yet run on."""
        return len(self.request.prompt) + len(self.tokens) - 1

    @property
    def is_prefilling(self) -> bool:
        return self.prefilled is not None

    @property
    def held_tokens(self) -> int:
        """How many of its tokens the KV cache holds."""
        if self.prefilled is not None:
            return self.prefilled
        return self.anchor_position if self.tokens else 0

    @property
    def ids(self) -> list[int]:
        return self.request.prompt + self.tokens

    @property
    def max_length(self) -> int:
        return len(self.request.prompt) + len(self.tokens) + self.remaining_tokens

    def extend(self, tokens: list[int], stop_ids: frozenset[int]) -> int:
        """Append tokens until it finishes. Returns how many it took."""
        stops = self.request.stops
        for count, token in enumerate(tokens, 1):
            if self.prediction is not None:
                self.prediction.follow(token, was_guessed=count < len(tokens))
                self.predicted_tokens = len(self.prediction.accepted)
            self.tokens.append(token)
            self.remaining_tokens -= 1
            if token in stop_ids or (stops is not None and stops(self.tokens)):
                self.finish("stop")
            elif self.remaining_tokens <= 0:
                self.finish("length")
            if self.finished:
                return count
        if self.lookup is not None:
            self.lookup.extend(tokens)
        return len(tokens)

    def finish(self, reason: Literal["stop", "length", "abort"]) -> None:
        self.finish_reason = reason
        self.lattice = None
        self.lookup = None
        self.prediction = None
