"""Heads, which make a block's guesses agree with each other.

All slots of a block are computed at once, so no slot knows what the one before it guessed. A head
adds a score to each candidate's logit, given the token in the slot before. DFlash has no head.
DSpark also has a confidence head, which says how likely a guess is to be accepted.

To add one, write it here, give it a config in `config.py`, and name its keys in `formats/`.
"""

from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from blockdraft.draft.config import DraftConfig, MarkovConfig, SelectorConfig
from blockdraft.draft.roles import Role


class Head(Protocol):
    """A score is the dot product of a query and a key. A head is a module that declares `ROLES`."""

    NAME: ClassVar[str]  # of the module in a checkpoint

    def queries(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """From each slot's state and the token before it.

        [.., guesses, hidden], [.., guesses] -> [.., guesses, rank]
        """

    def keys(self, rows: Tensor) -> Tensor:
        """For these rows of the draft's LM head. [..] -> [.., rank]"""


class Selector(nn.Module):
    """DFlash2's candidate selector. It scores only the `top_k` likeliest tokens of a slot."""

    NAME: ClassVar[str] = "candidate_selector"
    ROLES: ClassVar = {
        "predecessor_codebook": Role.QUERY_CODEBOOK,
        "successor_codebook": Role.KEY_CODEBOOK,
        "hidden_projection": Role.HEAD_PROJECTION,
    }

    def __init__(self, hidden_size: int, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook = nn.Embedding(vocab_size, rank)
        self.successor_codebook = nn.Embedding(vocab_size, rank)
        self.hidden_projection = nn.Linear(hidden_size, rank, bias=False)

    def queries(self, hidden: Tensor, previous: Tensor) -> Tensor:
        return self.hidden_projection(hidden) * self.predecessor_codebook(previous)

    def keys(self, rows: Tensor) -> Tensor:
        return self.successor_codebook(rows)


def head_scores(head: Head, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
    """What to add to each candidate's logit, after each of `n` possible tokens before it.

    hidden [.., hidden], previous [.., n], candidates [.., k] -> [.., n, k]
    """
    return head.queries(hidden.unsqueeze(-2), previous) @ head.keys(candidates).mT


class Markov(nn.Module):
    """DSpark's Markov head. It scores every token."""

    NAME: ClassVar[str] = "markov_head"
    ROLES: ClassVar = {
        "markov_w1": Role.QUERY_CODEBOOK,
        "markov_w2": Role.KEY_CODEBOOK,
        "gate_proj": Role.HEAD_PROJECTION,
        "joint_proj": Role.HEAD_PROJECTION,
    }

    def __init__(self, config: DraftConfig, head: MarkovConfig) -> None:
        super().__init__()
        rank = head.rank
        self.rank = rank
        self.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_w2 = nn.Embedding(config.lm_head_rows, rank)
        self.gate_proj: nn.Linear | None = None
        self.joint_proj: nn.Linear | None = None
        if head.kind == "gated":
            self.gate_proj = nn.Linear(config.hidden_size + rank, rank)
        if head.kind == "rnn":
            self.joint_proj = nn.Linear(2 * rank + config.hidden_size, 3 * rank)

    def first_state(self, hidden: Tensor) -> Tensor:
        """What an rnn head carries into a block. [.., guesses, hidden] -> [.., rank]"""
        return hidden.new_zeros(*hidden.shape[:-2], self.rank)

    def step(self, hidden: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One slot's query, and the state after it. [.., hidden], [..], [.., rank]"""
        before = self.markov_w1(previous)
        if self.gate_proj is not None:
            return before * self.gate_proj(torch.cat([hidden, before], dim=-1)).sigmoid(), state
        if self.joint_proj is None:
            return before, state
        joint = self.joint_proj(torch.cat([state, before, hidden], dim=-1))
        keep, update, output = joint.chunk(3, dim=-1)
        keep = keep.sigmoid()
        return output.tanh(), keep * state + (1 - keep) * update.tanh()

    def queries(self, hidden: Tensor, previous: Tensor) -> Tensor:
        state = self.first_state(hidden)
        if self.joint_proj is None:  # no state, so all slots go at once
            return self.step(hidden, previous, state)[0]
        queries = []
        for slot in range(previous.shape[-1]):
            query, state = self.step(hidden[..., slot, :], previous[..., slot], state)
            queries.append(query)
        return torch.stack(queries, dim=-2)

    def keys(self, rows: Tensor) -> Tensor:
        return self.markov_w2(rows)


class Confidence(nn.Module):
    """DSpark's confidence head."""

    ROLES: ClassVar = {"proj": Role.HEAD_PROJECTION}

    def __init__(self, hidden_size: int, config: MarkovConfig) -> None:
        super().__init__()
        self.reads_previous = config.confidence == "hidden+markov"
        self.proj = nn.Linear(hidden_size + (config.rank if self.reads_previous else 0), 1)

    def forward(self, hidden: Tensor, before: Tensor) -> Tensor:
        """The log-odds that a slot's guess is accepted, if all before it are.

        `before` is the Markov head's row for the token before. [.., hidden], [.., rank] -> [..]
        """
        inputs = torch.cat([hidden, before], dim=-1) if self.reads_previous else hidden
        return self.proj(inputs)[..., 0].float()


def make_head(config: DraftConfig) -> Selector | Markov | None:
    match config.head:
        case None:
            return None
        case SelectorConfig(rank=rank):
            return Selector(config.hidden_size, config.vocab_size, rank)
        case MarkovConfig() as head:
            return Markov(config, head)


def make_confidence(config: DraftConfig) -> Confidence | None:
    if isinstance(config.head, MarkovConfig) and config.head.confidence:
        return Confidence(config.hidden_size, config.head)
    return None
