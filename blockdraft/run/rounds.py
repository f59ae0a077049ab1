"""A later round of training, which begins when a run's data has gained a round."""

from dataclasses import replace

from blockdraft.budget import Goal
from blockdraft.data.domains import Domain
from blockdraft.train.state import TrainState


def first_new_shards(state: TrainState, domains: list[Domain]) -> list[int] | None:
    """Each domain's first shard of rounds that the state has not met. None if none has any."""
    firsts = []
    for domain, known in zip(domains, state.data_rounds or [1] * len(domains), strict=True):
        later = [each.shards for each in domain.manifest.rounds if each.number > known]
        firsts.append(min(later, default=len(domain.shards)))
    has_new = any(first < len(domain.shards) for first, domain in zip(firsts, domains, strict=True))
    return firsts if has_new else None


def next_round(
    state: TrainState, first_new: list[int], steps: int | None, minutes: float | None
) -> TrainState:
    """It trains on from the last checkpoint, and has the whole of `steps` or `minutes` to spend."""
    if state.first_new and not state.goal.is_reached(state.step):
        first_new = state.first_new  # a round that was stopped has not learned its answers yet
    return replace(
        state,
        round=state.round + 1,
        first_step=state.step,
        first_new=first_new,
        goal=Goal().updated(None if steps is None else state.step + steps, minutes),
        seconds=0.0,
        initial=None,
        initial_lengths=[],
    )
