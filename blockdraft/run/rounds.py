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


def ended_behind_its_draft(state: TrainState) -> bool:
    """Whether a finished round's last weights lost to the saved draft, as after a divergence."""
    return state.goal.is_reached(state.step) and state.best_step != state.step


def next_round(
    state: TrainState, first_new: list[int], steps: int | None, minutes: float | None
) -> TrainState:
    """It has the whole of `steps` or `minutes` to spend."""
    has_learned = state.goal.is_reached(state.step) and state.has_replaced_draft
    if state.first_new and not has_learned:  # the last round's answers are still new
        first_new = state.first_new
    return replace(
        state,
        round=state.round + 1,
        first_step=state.step,
        first_new=first_new,
        goal=Goal().updated(None if steps is None else state.step + steps, minutes),
        seconds=0.0,
        latest=None,
        unvalidated=None,
        initial_lengths=[],
    )
