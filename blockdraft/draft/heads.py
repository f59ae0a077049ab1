"""What DFlash2 adds to DFlash: convolutions along a block, and the candidate selector."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from blockdraft.draft.config import DFlash2Config


def convolve(inputs: Tensor, base: Tensor, delta: Tensor) -> Tensor:
    """Mix each slot with those before it in its block.

    inputs [.., block, hidden], base [kernel, hidden], delta [.., block, kernel, groups]
    """
    groups, block = delta.shape[-1], inputs.shape[-2]
    inputs = inputs.unflatten(-1, (groups, -1))
    base = base.unflatten(-1, (groups, -1))
    mixed = (base[0] + delta[..., 0, :, None]) * inputs
    for lag in range(1, min(len(base), block)):
        earlier = pad(inputs[..., :-lag, :, :], (0, 0, 0, 0, lag, 0))
        mixed = torch.addcmul(mixed, base[lag] + delta[..., lag, :, None], earlier)
    return mixed.flatten(-2)


class BlockConvolution(nn.Module):
    """A convolution before a sublayer and one after it. Both start as the identity."""

    def __init__(self, hidden_size: int, config: DFlash2Config) -> None:
        super().__init__()
        kernel, groups = config.conv_kernel_size, hidden_size // config.conv_group_size
        self.delta_shape = (2, kernel, groups)
        self.base_kernel = nn.Parameter(torch.zeros(2, kernel, hidden_size))
        self.kernel_projection = nn.Linear(hidden_size, 2 * kernel * groups, bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, inputs: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        before, after = self.kernel_projection(inputs).unflatten(-1, self.delta_shape).unbind(-3)
        outputs = sublayer(convolve(inputs, self.base_kernel[0], before))
        return convolve(outputs, self.base_kernel[1], after)


class Selector(nn.Module):
    """Scores a slot's candidates given the token in the slot before, and no other."""

    def __init__(self, hidden_size: int, vocab_size: int, rank: int) -> None:
        super().__init__()
        self.predecessor_codebook: nn.Module = nn.Embedding(vocab_size, rank)
        self.successor_codebook: nn.Module = nn.Embedding(vocab_size, rank)
        self.hidden_projection = nn.Linear(hidden_size, rank, bias=False)

    def query(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """[.., hidden], [..] -> [.., rank]"""
        return self.hidden_projection(hidden) * self.predecessor_codebook(previous)

    def forward(self, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """What to add to the candidates' logits. [.., hidden], [..], [.., k] -> [.., k]"""
        query = self.query(hidden, previous)
        return (self.successor_codebook(candidates) @ query[..., None])[..., 0]
