"""Verification rules: how a draft draws its guesses, and which of them the target keeps."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from blockdraft.config import Sampling
from blockdraft.inference.sampling import Stream, draw, uniform, warp


@dataclass(frozen=True)
class Proposal:
    guesses: Tensor  # [batch, slots]
    candidates: Tensor  # [batch, slots, k], the tokens that each guess was drawn from
    logits: Tensor  # [batch, slots, k], the draft's logits for them

    @classmethod
    def empty(cls, batch: int, device: torch.device) -> "Proposal":
        candidates = torch.zeros(batch, 0, 1, dtype=torch.long, device=device)
        return cls(candidates[..., 0], candidates, candidates.float())


class Rule(Protocol):
    def guess(self, logits: Tensor, candidates: Tensor, keys: Tensor) -> Tensor:
        """The index of the candidate to propose. [batch, k] -> [batch]"""

    def verify(self, logits: Tensor, proposal: Proposal, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens [batch, slots + 1], and how many of them to emit, [batch]."""


def leading(accepted: Tensor) -> Tensor:
    """Count the guesses before the first rejection. [batch, slots] -> [batch]"""
    return accepted.cumprod(dim=-1).sum(dim=-1)


@dataclass(frozen=True)
class Coupled:
    """Draft and target choose under the same noise, and a guess stands when they agree.

    Every emitted token is the target's own choice. At temperature 0 this is greedy decoding.
    """

    sampling: Sampling

    def guess(self, logits: Tensor, candidates: Tensor | None, keys: Tensor) -> Tensor:
        if self.sampling.temperature == 0:
            return logits.argmax(dim=-1)
        return draw(warp(logits, self.sampling), keys, Stream.TARGET, candidates)

    def verify(self, logits: Tensor, proposal: Proposal, keys: Tensor) -> tuple[Tensor, Tensor]:
        chosen = self.guess(logits, None, keys)
        return chosen, leading(proposal.guesses == chosen[:, :-1]) + 1


@dataclass(frozen=True)
class Rejection:
    """Leviathan et al. (2023), with separate noise for the guess, the test and the redraw."""

    sampling: Sampling

    def guess(self, logits: Tensor, candidates: Tensor, keys: Tensor) -> Tensor:
        return draw(warp(logits, self.sampling), keys, Stream.DRAFT, candidates)

    def verify(self, logits: Tensor, proposal: Proposal, keys: Tensor) -> tuple[Tensor, Tensor]:
        p = warp(logits, self.sampling).softmax(dim=-1)  # [batch, slots + 1, vocabulary]
        q = torch.zeros_like(p)  # stays 0 after the last guess, where the redraw is from p itself
        q[:, :-1].scatter_(
            -1, proposal.candidates, warp(proposal.logits, self.sampling).softmax(-1)
        )
        guesses = proposal.guesses[..., None]
        test = uniform(keys[:, :-1], Stream.ACCEPT, guesses)
        accepted = leading((test * q.gather(-1, guesses) < p.gather(-1, guesses))[..., 0])

        stop = torch.arange(len(p), device=p.device), accepted
        residual = (p[stop] - q[stop]).clamp(min=0)
        residual = torch.where(residual.sum(dim=-1, keepdim=True) > 0, residual, p[stop])
        tokens = pad(proposal.guesses, (0, 1))
        tokens[stop] = draw(residual.log(), keys[stop], Stream.TARGET)
        return tokens, accepted + 1


def rule_for(sampling: Sampling) -> Rule:
    if sampling.verify == "rejection" and sampling.temperature > 0:
        return Rejection(sampling)
    return Coupled(sampling)
