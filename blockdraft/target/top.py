"""The largest logits of each row.

On a CPU, torch's `topk` and `argmax` look at one value at a time, while `amax` is vectorized. So
the vocabulary is cut into runs, and only the runs with the largest maxima are searched.
"""

from torch import Tensor

RUN = 64


def largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and the indices, as from `topk`. [.., vocabulary] -> [.., count] each"""
    size = logits.shape[-1]
    count = min(count, size)
    if not logits.is_cpu or size % RUN or size < 4 * count * RUN:
        return logits.topk(count)
    runs = logits.unflatten(-1, (-1, RUN))
    best_runs = runs.amax(dim=-1).topk(count).indices
    values, places = runs.take_along_dim(best_runs[..., None], dim=-2).flatten(-2).topk(count)
    return values, best_runs.gather(-1, places // RUN) * RUN + places % RUN


def greedy(logits: Tensor) -> Tensor:
    """The index of the first largest value, as from `argmax`. [.., vocabulary] -> [..]"""
    if not logits.is_cpu or logits.shape[-1] % RUN:
        return logits.argmax(dim=-1)
    runs = logits.unflatten(-1, (-1, RUN))
    best_run = runs.amax(dim=-1).argmax(dim=-1)
    place = runs.take_along_dim(best_run[..., None, None], dim=-2)[..., 0, :].argmax(dim=-1)
    return best_run * RUN + place
