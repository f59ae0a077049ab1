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
from blockdraft.draft.config import SelectorConfig
from blockdraft.draft.heads import Markov, head_scores
from blockdraft.draft.network import Draft
from blockdraft.inference.sampling import warp
from blockdraft.target.adapter import Target
from blockdraft.target.cache import KVCache, Span
from blockdraft.target.packed import packed_linear
from blockdraft.target.top import greedy

HEADLESS_CANDIDATES = 64  # for each guess, where no head sets the count
MARKOV_CANDIDATES = 16
CONFIDENCE_WEIGHT = 0.5  # of a confidence head, against the draft's own log-odds
MIN_LOG_PROBABILITY = -5.0  # a less likely candidate earns no place in a tree
NOT_A_CANDIDATE = -1  # as an index; it also selects the scores' last row


class Proposal(NamedTuple):
    candidates: Tensor  # [batch, guesses, k]
    # One row after each candidate of the guess before (for the first guess, after the anchor), and
    # a last row after any other token. A draft with no head has only that last row.
    scores: Tensor  # [batch, guesses, k + 1, k]
    others: Tensor  # [batch, guesses]: the log-sum-exp of all other tokens' logits
    # [batch, guesses, k]: for each row of the scores but the last, a confidence head's log-odds
    confidence: Tensor | None = None

    def on_host(self) -> "Proposal":
        return Proposal._make(None if part is None else part.cpu() for part in self)

    def lattice(self, row: int, noise: np.ndarray, sampling: Sampling) -> "Lattice":
        """One row of a proposal that is on the host."""
        candidates, scores, others = (part.numpy()[row] for part in self[:3])
        confidence = None if self.confidence is None else self.confidence.numpy()[row]
        return Lattice(candidates, scores, others, noise, sampling, confidence)


class Proposer(Protocol):
    """It keeps what it knows of a sequence in `cache`, whose rows the model runner manages."""

    taps: tuple[int, ...]  # the target's layers whose features it reads
    guesses: int
    bytes_per_token: int  # of its cache
    window: int | None  # how many of the newest tokens it reads, if not all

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
        self.window = draft.config.window
        keys_and_values = 2 * len(draft.layers) * draft.config.kv_heads * draft.config.head_dim
        self.bytes_per_token = keys_and_values * target.dtype.itemsize
        self.shortlist: Tensor | None = None
        self.lm_head: nn.Module = target.lm_head
        rows: Tensor | slice = slice(None)  # of the draft's LM head
        known = draft.shortlist if use_shortlist else None
        if known is not None and 2 * len(known) <= draft.config.lm_head_rows:
            # Row 0 stands in for any token that a reduced vocabulary lacks.
            listed = draft.rows_of(torch.tensor(known, device=target.device)).clamp(min=0).unique()
            self.shortlist = draft.tokens_of(listed)
            rows = listed
        if draft.lm_head is not None:
            self.lm_head = packed_linear(draft.lm_head.weight[rows])
        elif self.shortlist is not None:
            self.lm_head = packed_linear(target.lm_head_weight[rows])
        self.markov_keys: Tensor | None = None  # a row for each column of the logits
        if isinstance(draft.head, Markov):
            self.markov_keys = draft.head.markov_w2.weight[rows]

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
        if isinstance(draft.head, Markov):
            return self._with_markov(draft.head, tokens, hidden, logits)

        selector = draft.config.head
        count = selector.top_k if isinstance(selector, SelectorConfig) else HEADLESS_CANDIDATES
        best, columns, others = split_off_best(logits, count)
        candidates = self._tokens(columns)
        scores = best[:, :, None]
        if draft.head is not None:
            added = head_scores(draft.head, hidden, tokens_before(tokens, candidates), candidates)
            scores = scores + pad(added, (0, 0, 0, 1))
        return Proposal(candidates, scores, others)

    def _with_markov(
        self, head: Markov, tokens: Tensor, hidden: Tensor, logits: Tensor
    ) -> Proposal:
        """This head can lift any token to the top. So the candidates are the best ones along the
        greedy chain, which makes that chain the one that an engine guesses.

        Other paths borrow the chain's state, if the head has one.
        """
        assert self.markov_keys is not None
        previous = tokens
        states = [head.first_state(hidden)]
        along_chain = []
        for slot in range(self.guesses):
            query, state = head.step(hidden[:, slot], previous, states[-1])
            states.append(state)
            along_chain.append(logits[:, slot] + query @ self.markov_keys.T)
            previous = self._tokens(greedy(along_chain[-1]))
        _, columns, others = split_off_best(torch.stack(along_chain, dim=1), MARKOV_CANDIDATES)
        candidates = self._tokens(columns)

        before = tokens_before(tokens, candidates)  # [batch, guesses, k]
        each_hidden = hidden[:, :, None].expand(*before.shape, -1)
        each_state = torch.stack(states[:-1], dim=1)[:, :, None].expand(*before.shape, -1)
        queries, _ = head.step(each_hidden, before, each_state)
        added = queries @ self.markov_keys[columns].mT
        scores = logits.gather(-1, columns)[:, :, None] + pad(added, (0, 0, 0, 1))
        return Proposal(candidates, scores, others, self.draft.confidence(each_hidden, before))

    def _tokens(self, columns: Tensor) -> Tensor:
        """The ids for these columns of the logits."""
        return self.draft.tokens_of(columns) if self.shortlist is None else self.shortlist[columns]


def split_off_best(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The largest logits, their columns, and the log-sum-exp of the rest. It spoils `logits`."""
    best, columns = logits.topk(min(count, logits.shape[-1]))
    return best, columns, logits.scatter_(-1, columns, -torch.inf).logsumexp(dim=-1)


def tokens_before(anchor_tokens: Tensor, candidates: Tensor) -> Tensor:
    """What may stand before each guess. [batch], [batch, guesses, k] -> [batch, guesses, k]"""
    first = anchor_tokens[:, None, None].expand_as(candidates[:, :1])
    return torch.cat([first, candidates[:, :-1]], dim=1)


class Lattice:
    """One row of a proposal, on the host. An index counts among one guess's candidates."""

    def __init__(
        self,
        candidates: np.ndarray,
        scores: np.ndarray,
        others: np.ndarray,
        noise: np.ndarray,
        sampling: Sampling,
        confidence: np.ndarray | None = None,
    ) -> None:
        """The shapes are a `Proposal`'s without the batch. `noise` is Gumbel's, [guesses, k]."""
        self.candidates: list[list[int]] = candidates.tolist()
        self.guesses = len(candidates)
        self.scores = finite(scores)
        self.others = finite(others)
        self.noisy_scores = self.scores + sampling.temperature * noise[:, None]
        self.sampling = sampling
        self.confidence = None if confidence is None else finite(confidence)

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
        """With one more column, for all other tokens. They shape the tree, and nothing is drawn
        from them."""
        others = np.broadcast_to(self.others[:, None, None], (*self.scores.shape[:2], 1))
        scores = np.concatenate([self.noisy_scores, others], axis=-1)
        if self.confidence is not None:
            # All candidates move together, so a sure slot gets more nodes and keeps their order.
            plain = np.concatenate([self.scores, others], axis=-1)[:, :-1]
            extra = extra_confidence(plain, self.confidence)
            scores[:, :-1, :-1] += CONFIDENCE_WEIGHT * extra[..., None]
        return log_softmax(scores)

    @cached_property
    def _filtered(self) -> np.ndarray:
        """The scores as a chain draws from them. A tree can afford what the filters would drop."""
        if self.sampling.temperature == 0:
            return self.scores
        return warp(torch.from_numpy(self.scores), self.sampling).numpy()

    def _row(self, previous: int) -> int:
        return previous if self.scores.shape[1] > 1 else NOT_A_CANDIDATE


def extra_confidence(scores: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """By how much a confidence head's log-odds exceed the draft's own for its best candidate.

    scores [guesses, k, k + 1], with all other tokens last; confidence [guesses, k]
    """
    is_best = np.arange(scores.shape[-1]) == scores[..., :-1].argmax(axis=-1)[..., None]
    best = scores[..., :-1].max(axis=-1)
    rest = np.logaddexp.reduce(np.where(is_best, -np.inf, scores), axis=-1)
    return confidence - (best - rest)


def finite(scores: np.ndarray) -> np.ndarray:
    """A draft that overflows must cost only speed."""
    if np.isfinite(scores).all():  # several times faster than replacing nothing
        return scores.astype(np.float64)
    return np.nan_to_num(scores.astype(np.float64), nan=0, posinf=1e4, neginf=-1e4)


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
