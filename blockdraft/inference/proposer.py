"""Where guesses come from: a proposer on the device, and its proposal as the host reads it.

A proposal holds a few candidates for each guess, with a score for each candidate after each
candidate of the guess before. That is a lattice, from which the host picks a chain or a tree.
"""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from blockdraft.config import Sampling
from blockdraft.draft.cached import over_cache
from blockdraft.draft.heads import head_scores
from blockdraft.draft.network import Draft
from blockdraft.inference.sampling import warp
from blockdraft.target.adapter import Target
from blockdraft.target.cache import KVCache, Span
from blockdraft.target.packed import packed_linear

HEADLESS_CANDIDATES = 64  # for each guess, where no head sets the count
MIN_LOG_PROBABILITY = -5.0  # a less likely candidate earns no place in a tree
NOT_A_CANDIDATE = -1  # as an index; it also selects the scores' last row


class Proposal(NamedTuple):
    candidates: Tensor  # [batch, guesses, k]
    # One row after each candidate of the guess before (for the first guess, after the anchor), and
    # a last row after any other token. A draft with no head has only that last row.
    scores: Tensor  # [batch, guesses, k + 1, k]
    others: Tensor  # [batch, guesses]: the log-sum-exp of all other tokens' logits


class Proposer(Protocol):
    """It keeps what it knows of a sequence in `cache`, whose rows the model runner manages."""

    taps: tuple[int, ...]  # the target's layers whose features it reads
    guesses: int
    bytes_per_token: int  # of its cache

    def observe(self, features: Tensor, span: Span, cache: KVCache) -> None:
        """Take in a pass of the target. A later pass overwrites its rejected tokens."""

    def propose(
        self, tokens: Tensor, anchors: Tensor, max_guesses: Tensor, span: Span, cache: KVCache
    ) -> Proposal:
        """From the anchors' ids and positions, and the guesses that can be used. [batch] each"""


class DraftProposer:
    """A block draft, which scores all guesses in one pass."""

    def __init__(self, draft: Draft, target: Target, use_shortlist: bool = False) -> None:
        """With `use_shortlist` it scores only the tokens that it trained on, if they are few."""
        self.draft = draft
        self.target = target
        self.taps = draft.config.target_layer_ids
        self.guesses = draft.config.guesses
        keys_and_values = 2 * len(draft.layers) * draft.config.kv_heads * draft.config.head_dim
        self.bytes_per_token = keys_and_values * target.dtype.itemsize
        self.shortlist: Tensor | None = None
        self.lm_head: nn.Module = target.lm_head
        known = draft.shortlist if use_shortlist else None
        if known is not None and 2 * len(known) <= draft.config.vocab_size:
            self.shortlist = torch.tensor(known, device=target.device)
            self.lm_head = packed_linear(target.lm_head_weight[self.shortlist])

    def observe(self, features: Tensor, span: Span, cache: KVCache) -> None:
        context = self.draft.context(features, span.positions)
        for layer, (keys, values) in enumerate(self.draft.keys_values(context)):
            cache.write(layer, span, keys, values)

    def states(
        self, tokens: Tensor, anchors: Tensor, max_guesses: Tensor, span: Span, cache: KVCache
    ) -> Tensor:
        """[batch, guesses, hidden]"""
        context = over_cache(self.draft.config, cache, span, anchors, max_guesses)
        table = self.target.embedding
        return self.draft(table, tokens[:, None], anchors[:, None], context)[:, 0]

    def propose(
        self, tokens: Tensor, anchors: Tensor, max_guesses: Tensor, span: Span, cache: KVCache
    ) -> Proposal:
        return self.score(tokens, self.states(tokens, anchors, max_guesses, span, cache))

    def score(self, tokens: Tensor, hidden: Tensor) -> Proposal:
        """From the anchors' ids, and the `states` of their blocks."""
        draft = self.draft
        logits = draft.scale_logits(self.lm_head(hidden)).float()
        count = draft.config.head.top_k if draft.config.head else HEADLESS_CANDIDATES
        best, indices = logits.topk(min(count, logits.shape[-1]))
        others = logits.scatter_(-1, indices, -torch.inf).logsumexp(dim=-1)
        candidates = indices if self.shortlist is None else self.shortlist[indices]

        scores = best[:, :, None]
        if draft.head is not None:
            anchor_tokens = tokens[:, None, None].expand_as(candidates[:, :1])
            previous = torch.cat([anchor_tokens, candidates[:, :-1]], dim=1)
            added = head_scores(draft.head, hidden, previous, candidates)
            scores = scores + pad(added, (0, 0, 0, 1))
        return Proposal(candidates, scores, others)


class Lattice:
    """One row of a proposal, on the host. An index counts among one guess's candidates."""

    def __init__(
        self,
        candidates: np.ndarray,
        scores: np.ndarray,
        others: np.ndarray,
        noise: np.ndarray,
        sampling: Sampling,
    ) -> None:
        """The shapes are a `Proposal`'s without the batch. `noise` is Gumbel's, [guesses, k]."""
        self.candidates: list[list[int]] = candidates.tolist()
        self.guesses = len(candidates)
        self.scores = finite(scores)
        self.others = finite(others)
        self.noisy_scores = self.scores + sampling.temperature * noise[:, None]
        self.sampling = sampling

    def chain(self) -> list[int]:
        """The index of each guess's best candidate under the noise, which makes it a draw."""
        allowed = np.where(np.isfinite(self._filtered), self.noisy_scores, -np.inf)
        indices = []
        previous = 0
        for scores in allowed:
            previous = int(scores[self._row(previous)].argmax())
            indices.append(previous)
        return indices

    def probabilities(self, chain: list[int]) -> np.ndarray:
        """What a chain was drawn from. [guesses, k]"""
        if self.sampling.temperature == 0:
            return np.eye(self.scores.shape[-1])[chain]
        rows = [self._row(index) for index in (0, *chain[:-1])]
        return np.exp(log_softmax(self._filtered[range(self.guesses), rows]))

    def likely_tokens(self, guess: int, previous: int) -> dict[int, float]:
        """After the candidate with the index `previous`: tokens and their log-probabilities."""
        values = self.log_probabilities[guess, self._row(previous), :-1].tolist()
        pairs = zip(self.candidates[guess], values, strict=True)
        return {token: value for token, value in pairs if value > MIN_LOG_PROBABILITY}

    def index(self, guess: int, token: int) -> int:
        candidates = self.candidates[guess] if guess < self.guesses else []
        return candidates.index(token) if token in candidates else NOT_A_CANDIDATE

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        """With one more column, for all other tokens."""
        others = np.broadcast_to(self.others[:, None, None], (*self.scores.shape[:2], 1))
        return log_softmax(np.concatenate([self.noisy_scores, others], axis=-1))

    @cached_property
    def _filtered(self) -> np.ndarray:
        """The scores as a chain draws from them. A tree can afford what the filters would drop."""
        if self.sampling.temperature == 0:
            return self.scores
        return warp(torch.from_numpy(self.scores), self.sampling).numpy()

    def _row(self, previous: int) -> int:
        return previous if self.scores.shape[1] > 1 else NOT_A_CANDIDATE


def finite(scores: np.ndarray) -> np.ndarray:
    """A draft that overflows must cost only speed."""
    if np.isfinite(scores).all():  # several times faster than replacing nothing
        return scores.astype(np.float64)
    return np.nan_to_num(scores.astype(np.float64), nan=0, posinf=1e4, neginf=-1e4)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
