"""One row's proposal on the host, where chains and trees are picked from it."""

from functools import cached_property

import numpy as np
import torch

from blockdraft.config import Sampling
from blockdraft.inference.sampling import warp

LEAST_LOG_CHANCE = -5.0  # a less likely candidate earns no place in a tree
ELSEWHERE = -1  # the place of a token that is not among its slot's candidates


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


class Lattice:
    def __init__(
        self,
        candidates: np.ndarray,
        scores: np.ndarray,
        others: np.ndarray,
        noise: np.ndarray,
        sampling: Sampling,
    ) -> None:
        """The shapes are a `Proposal`'s without the batch. `noise` is Gumbel's, [slots, k]."""
        self.candidates: list[list[int]] = candidates.astype(np.int64).tolist()
        # A draft that overflows must cost only speed.
        self.scores = np.nan_to_num(scores, nan=0, posinf=1e4, neginf=-1e4)
        self.others = np.nan_to_num(others, nan=0, posinf=1e4, neginf=-1e4)
        self.ranks = self.scores + sampling.temperature * noise[:, None]
        self.sampling, self.slots = sampling, len(candidates)

    def row(self, previous: int) -> int:
        return previous if self.scores.shape[1] > 1 else ELSEWHERE

    @cached_property
    def filtered(self) -> np.ndarray:
        """The scores as a chain draws from them. A tree can afford what the filters would drop."""
        if self.sampling.temperature == 0:
            return self.scores
        return warp(torch.from_numpy(self.scores), self.sampling).numpy()

    def chain(self) -> list[int]:
        """The place of the best candidate in each slot, under the noise: a draw."""
        places = [0]
        for ranks in np.where(np.isfinite(self.filtered), self.ranks, -np.inf):
            places.append(int(ranks[self.row(places[-1])].argmax()))
        return places[1:]

    def chances(self, places: list[int]) -> np.ndarray:
        """What a chain was drawn from. [slots, k]"""
        if self.sampling.temperature == 0:
            return np.eye(self.scores.shape[-1])[places]
        rows = [self.row(place) for place in (0, *places[:-1])]
        return np.exp(log_softmax(self.filtered[range(self.slots), rows]))

    @cached_property
    def log_chances(self) -> np.ndarray:
        """With one more column, for all other tokens."""
        others = np.broadcast_to(self.others[:, None, None], (*self.ranks.shape[:2], 1))
        return log_softmax(np.concatenate([self.ranks, others], axis=-1))

    def options(self, slot: int, previous: int) -> dict[int, float]:
        """The likely tokens after the candidate at this place, with their log-chances."""
        pairs = zip(
            self.candidates[slot], self.log_chances[slot, self.row(previous)].tolist(), strict=False
        )
        return {token: value for token, value in pairs if value > LEAST_LOG_CHANCE}

    def place(self, slot: int, token: int) -> int:
        found = self.candidates[slot] if slot < self.slots else ()
        return found.index(token) if token in found else ELSEWHERE
