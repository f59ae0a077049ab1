"""A head's codebooks as they are trained: learned maps of the target's embedding.

A table with a free row for each token would learn nothing about the tokens that training seldom
meets. A map of the embedding gives them sensible rows, and is multiplied out when it is saved.
"""

import torch
from torch import Tensor, nn

# A head's score is a product of three projections, so AdamW needs inputs far below unit scale.
INPUT_NORM = 3
WHITENED_TOKENS = 8192
MULTIPLIED_AT_ONCE = 8192  # rows
DAMPING = 0.05  # of the mean variance


def spread_evenly(table: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and a matrix that only scale the embedding. -> [hidden], [hidden, hidden]"""
    scale = INPUT_NORM / float(table.std(dim=0).float().norm())
    identity = torch.eye(table.shape[1], device=table.device)
    return table.mean(dim=0, dtype=torch.float32), scale * identity


def whiten(table: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and a matrix that decorrelate the embedding of the tokens that answers use.

    Common tokens lie close together in it, and AdamW is slow to tell them apart.
    """
    counts, ids = counts.to(table.device).topk(min(WHITENED_TOKENS, len(counts)))
    shares = counts.sqrt() / counts.sqrt().sum()
    centre = shares @ table[ids].float()
    rows = (table[ids] - centre) * shares.sqrt()[:, None]
    variances, axes = torch.linalg.eigh(rows.T @ rows)
    if not variances.mean() > 1e-9 * centre.square().mean():  # the answers repeat one token
        return spread_evenly(table)
    gains = (variances + DAMPING * variances.mean()).rsqrt()
    gains *= INPUT_NORM / (variances * gains.square()).sum().sqrt()
    return centre, axes * gains @ axes.T


class WhitenedEmbedding:
    """The input of every codebook."""

    def __init__(self, table: Tensor) -> None:
        self.table = table
        self.centre, self.whitening = spread_evenly(table)

    def __call__(self, ids: Tensor) -> Tensor:
        return (self.table[ids] - self.centre) @ self.whitening

    def times(self, matrix: Tensor, ids: Tensor) -> Tensor:
        """For many ids, under a matrix [hidden, rank] that holds the whitening already."""
        parts = ids.split(MULTIPLIED_AT_ONCE)
        return torch.cat([(self.table[part] - self.centre) @ matrix for part in parts])


class FactoredCodebook(nn.Module):
    def __init__(self, embedding: WhitenedEmbedding, rows: int, rank: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.tokens = torch.arange(rows, device=embedding.table.device)  # that each row is for
        self.base: Tensor | None = None  # [rows, rank], of the draft that is being adapted
        self.cached: tuple[Tensor, Tensor] | None = None  # some rows, and their inputs
        self.projection = nn.Linear(embedding.table.shape[1], rank, bias=False)

    def cache(self, rows: Tensor, dtype: torch.dtype) -> None:
        """Keep the inputs for this very tensor of rows, which every step asks for."""
        self.cached = rows, self.embedding(self.tokens[rows]).to(dtype)

    def forward(self, rows: Tensor) -> Tensor:
        embedding = self.embedding
        if self.cached is not None and rows is self.cached[0]:
            values = self.projection(self.cached[1])
        elif rows.shape == self.tokens.shape:  # for all rows, the small matrices go first
            values = embedding.times(self.projection(embedding.whitening), self.tokens[rows])
        else:
            values = self.projection(embedding(self.tokens[rows]))
        return values if self.base is None else values + self.base[rows].to(values.dtype)

    def multiplied_out(self, weight: Tensor) -> Tensor:
        """Every row, under this weight for the projection."""
        matrix = self.embedding.whitening @ weight.to(self.tokens.device).T
        values = self.embedding.times(matrix, self.tokens)
        return values if self.base is None else values + self.base
