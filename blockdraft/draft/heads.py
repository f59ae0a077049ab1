"""Heads, which make a block's guesses agree with each other.

All slots of a block are computed at once, so no slot knows what the one before it guessed. A head
adds a score to each candidate's logit, given the token in the slot before. DFlash has no head.

To add one, write it here, give it a config in `config.py`, and name its keys in `formats/`.
"""

from typing import ClassVar, Protocol

from torch import Tensor, nn

from blockdraft.draft.config import DraftConfig, SelectorConfig
from blockdraft.draft.roles import Role


class Head(Protocol):
    """A score is the dot product of a query and a key. A head is a module that declares `ROLES`."""

    NAME: ClassVar[str]  # of the module in a checkpoint

    def queries(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """From a slot's state and the token before it. [.., hidden], [..] -> [.., rank]"""

    def keys(self, tokens: Tensor) -> Tensor:
        """[..] -> [.., rank]"""


def head_scores(head: Head, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
    """What to add to each candidate's logit, after each of `n` possible tokens before it.

    hidden [.., hidden], previous [.., n], candidates [.., k] -> [.., n, k]
    """
    return head.queries(hidden.unsqueeze(-2), previous) @ head.keys(candidates).mT


class Selector(nn.Module):
    """DFlash2's candidate selector."""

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

    def keys(self, tokens: Tensor) -> Tensor:
        return self.successor_codebook(tokens)


def make_head(config: DraftConfig) -> Selector | None:
    match config.head:
        case None:
            return None
        case SelectorConfig(rank=rank):
            return Selector(config.hidden_size, config.vocab_size, rank)
