"""A head's codebooks as they are trained: learned maps of the target's embedding.

A table with a free row for each token would learn nothing about the tokens that training seldom
meets. A map of the embedding gives them sensible rows, and is multiplied out when it is saved.
"""

import torch
from torch import Tensor, nn

# A head's score is a product of three projections, so AdamW needs inputs far below unit scale.
INPUT_NORM = 3
WHITENED_TOKENS = 8192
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
        self.cached: tuple[Tensor, Tensor] | None = None  # ids, and their rows

    def __call__(self, ids: Tensor) -> Tensor:
        if self.cached is not None and ids is self.cached[0]:
            return self.cached[1]
        return (self.table[ids] - self.centre) @ self.whitening

    def cache(self, ids: Tensor, dtype: torch.dtype) -> None:
        """Keep the rows for this very tensor of ids, which every step asks for."""
        self.cached = ids, self(ids).to(dtype)


class FactoredCodebook(nn.Module):
    def __init__(self, embedding: WhitenedEmbedding, rank: int) -> None:
        super().__init__()
        self.embedding = embedding
        self.base: Tensor | None = None  # [vocabulary, rank], of the draft that is being adapted
        self.projection = nn.Linear(embedding.table.shape[1], rank, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.projection(self.embedding(ids))
        return rows if self.base is None else rows + self.base[ids].to(rows.dtype)

    def multiplied_out(self, weight: Tensor) -> Tensor:
        """Every token's row, under this weight for the projection."""
        table = self.embedding.table
        matrix = self.embedding.whitening @ weight.to(table.device).T
        rows = torch.cat([(part - self.embedding.centre) @ matrix for part in table.split(8192)])
        return rows if self.base is None else rows + self.base
