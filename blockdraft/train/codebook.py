"""The selector's codebooks as they are trained."""

import torch
from torch import Tensor, nn

# The score is a product of three projections, so AdamW needs inputs far below unit scale.
INPUT_NORM = 3
WHITENED_TOKENS = 8192
DAMPING = 0.05  # of the mean variance


def spread_evenly(table: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and a matrix that only scale the embedding. -> [hidden], [hidden, hidden]"""
    scale = INPUT_NORM / float(table.std(dim=0).float().norm())
    return table.mean(dim=0, dtype=torch.float32), scale * torch.eye(table.shape[1])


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


class FactoredCodebook(nn.Module):
    """A learned map of the target's embedding, so that rare tokens get sensible rows.

    Its other tensors are the student's, which stores them.
    """

    def __init__(self, table: Tensor, centre: Tensor, whitening: Tensor, rank: int) -> None:
        super().__init__()
        self.table, self.centre, self.whitening = table, centre, whitening
        self.base: Tensor | None = None  # [vocabulary, rank], of the draft that is being adapted
        self.projection = nn.Linear(table.shape[1], rank, bias=False)

    def inputs(self, ids: Tensor) -> Tensor:
        return (self.table[ids] - self.centre) @ self.whitening

    def forward(self, ids: Tensor, inputs: Tensor | None = None) -> Tensor:
        rows = self.projection(self.inputs(ids) if inputs is None else inputs)
        return rows if self.base is None else rows + self.base[ids].to(rows.dtype)

    def multiplied_out(self, weight: Tensor) -> Tensor:
        """Every token's row, under this weight for the projection."""
        matrix = self.whitening @ weight.to(self.table.device).T
        rows = torch.cat([(part - self.centre) @ matrix for part in self.table.split(8192)])
        return rows if self.base is None else rows + self.base
