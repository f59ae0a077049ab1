"""What a budget buys, said before it is spent, and whether that is enough for the draft."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from statistics import fmean

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.config import (
    DeviceSettings,
    FeatureSettings,
    PrepareSettings,
    TargetSettings,
    TrainSettings,
)
from blockdraft.console import note
from blockdraft.data.domains import Domain, all_samples
from blockdraft.data.limits import thinks, warn_if_thinking_is_cut
from blockdraft.run.job import Job
from blockdraft.run.memory import draft_weights
from blockdraft.run.pace import (
    Lengths,
    Rates,
    TargetCost,
    answer_seconds,
    measure_rates,
    step_seconds,
)
from blockdraft.run.plan import PreparePlan
from blockdraft.run.report import EVAL_SHARE, SPARE_SHARE
from blockdraft.target.loading import load_shape, pick_dtype
from blockdraft.train.state import Recipe, TrainState

# Assumed until there are answers, in tokens.
USUAL_PROMPT = 256
USUAL_ANSWER = 600
USUAL_THINKING_ANSWER = 3000

# A new draft needs an answer token, and a trained block, for this many of its weights at least.
WEIGHTS_PER_TOKEN = 100
MANY_EPOCHS = 20
MEASURED_SAMPLES = 64


@dataclass(frozen=True)
class Data:
    """The answers to train on."""

    answers: float = 0
    tokens: float = 0  # in them
    prompt_tokens: float = 0

    @classmethod
    def of(cls, domains: list[Domain]) -> "Data":
        samples = all_samples(domains)
        spread = range(0, len(samples), max(1, len(samples) // MEASURED_SAMPLES))
        prompt = fmean([samples[index].start for index in spread] or [0])
        tokens = sum(domain.manifest.counts.get("training_tokens", 0) for domain in domains)
        return cls(len(samples), tokens, prompt * len(samples))

    def __add__(self, other: "Data") -> "Data":
        return Data(
            self.answers + other.answers,
            self.tokens + other.tokens,
            self.prompt_tokens + other.prompt_tokens,
        )

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.prompt_tokens / self.answers, self.tokens / self.answers)

    def epoch_steps(self, recipe: Recipe) -> float:
        """The steps of a pass over the data, in which each token is an anchor about once."""
        return max(self.tokens / recipe.anchors, self.answers) / recipe.global_batch


def rough(number: float) -> str:
    """Two digits, as an estimate deserves."""
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def needed_steps(weights: int, recipe: Recipe, data: Data) -> float:
    """For a new draft of so many weights."""
    blocks = weights / WEIGHTS_PER_TOKEN
    return blocks / (recipe.global_batch * min(recipe.anchors, data.lengths.answer))


def shortfalls(weights: int, recipe: Recipe, data: Data, steps: float, flag: str) -> list[str]:
    """What a new draft of so many weights lacks, if `flag` decides its steps."""
    least = weights / WEIGHTS_PER_TOKEN
    least_steps = needed_steps(weights, recipe, data)
    lacks = []
    if data.tokens < least:
        lacks.append(
            f"It needs at least {rough(least)} answer tokens, and gets {rough(data.tokens)}: "
            "prepare more, through --data, --minutes or --max-prompts."
        )
    if steps < least_steps:
        lacks.append(
            f"It needs at least {rough(least_steps)} steps, and gets {rough(steps)}: raise {flag}."
        )
    return lacks


@dataclass
class Forecast:
    """Only the main rank calls it."""

    job: Job

    def before_preparing(self, share: float) -> None:
        """`share` of the budget is for answers."""
        job = self.job
        plans = [domain.prepare for domain in job.plan.domains if domain.prepare]
        asked = job.options[PrepareSettings]
        if not plans or asked.answers == "keep":
            return
        warn_if_thinking_is_cut(plans[0].chat, min(plans[0].max_new_tokens, plans[0].max_length))
        is_begun = any(plan.stored for plan in plans)
        if job.budget.minutes is None or asked.server or is_begun:
            return

        seconds = 60 * job.budget.minutes
        data = Data.of([Domain.open(each.place) for each in job.plan.domains if not each.prepare])
        preparing = 0.0
        for plan in plans:
            lengths = assumed_lengths(plan)
            each = answer_seconds(self.rates, self.target, lengths, plan.batch_size) / ranks.count()
            count = plan.goal.count or ceil(seconds * share * plan.share / each)
            data += Data(count, count * lengths.answer, count * lengths.prompt)
            preparing += count * each

        bought = f"{rough(data.answers)} answers with {rough(data.tokens)} tokens"
        steps = None
        if job.plan.train is not None:
            left = seconds * (1 - EVAL_SHARE - SPARE_SHARE) - preparing
            steps = job.plan.train.goal.count or self._steps_in(left, data)
            bought += f", and {self._describe(steps, data)}"
        note(
            f"Budget: by a rough estimate, {job.budget.minutes:g} minutes buy {bought}, if the "
            f"sources have that many prompts and an answer has {data.lengths.answer:.0f} tokens."
        )
        if steps is not None:
            self._warn(data, steps)

    def before_training(self, state: TrainState, data: Data, budget: Budget) -> None:
        """With the real data, and the budget for all of the run's steps."""
        if state.goal.is_reached(state.step):
            return
        steps = state.round_goal
        done = state.round_steps
        seconds = budget.less(state.seconds).left()
        if steps is None and done and state.seconds:
            steps = done + max(0, int(seconds * done / state.seconds))
        elif steps is None:
            steps = self._steps_in(seconds, data)
        start = "Plan:" if state.goal.count else "Budget: by a rough estimate, training gets"
        note(
            f"{start} {self._describe(steps, data, exact=bool(state.goal.count))} "
            f"on {data.answers:,} answers with {data.tokens:,} tokens."
        )
        self._warn(data, steps, is_later_round=state.first_step > 0)

    @cached_property
    def rates(self) -> Rates:
        device = self.job.accelerator.device
        return measure_rates(device, pick_dtype(self.job.options[TargetSettings].precision, device))

    @cached_property
    def target(self) -> TargetCost:
        job = self.job
        dtype = pick_dtype(job.options[TargetSettings].precision, job.accelerator.device)
        is_sharded = job.options[DeviceSettings].shard_target and ranks.count() > 1
        return TargetCost.read(job.plan.target, load_shape(job.plan.target), dtype, is_sharded)

    @cached_property
    def weights(self) -> int:
        return draft_weights(self.job.plan.config)[0]

    @property
    def recipe(self) -> Recipe:
        assert self.job.plan.train is not None
        return self.job.plan.train.setup.recipe

    def _steps_in(self, seconds: float, data: Data) -> int:
        features = self.job.options[FeatureSettings].features
        is_live = features == "live" or (features == "auto" and self.rates.device != "cpu")
        each = step_seconds(
            self.rates,
            self.target if is_live else None,
            self.job.plan.config,
            self.recipe,
            self.weights,
            data.lengths,
            ranks.count(),
        )
        return max(1, int(seconds / each))

    def _describe(self, steps: int, data: Data, exact: bool = False) -> str:
        count = f"{steps:,}" if exact else rough(steps)
        return (
            f"{count} steps ({rough(steps / data.epoch_steps(self.recipe))} passes over the data)"
        )

    def _warn(self, data: Data, steps: int, is_later_round: bool = False) -> None:
        job = self.job
        assert job.plan.train is not None
        by_time = job.budget.minutes is not None and job.options[TrainSettings].steps is None
        flag = "--minutes" if by_time else "--steps"
        is_new = job.plan.train.setup.init is None and not is_later_round
        if is_new and (lacks := shortfalls(self.weights, self.recipe, data, steps, flag)):
            note(
                f"Warning: this is too little for a new draft of {rough(self.weights)} weights. "
                f"{' '.join(lacks)} Or adapt a trained draft with --init."
            )
        elif steps > MANY_EPOCHS * data.epoch_steps(self.recipe):
            note(f"Warning: so many passes will overfit. Add prompts to --data, or lower {flag}.")


def assumed_lengths(plan: PreparePlan) -> Lengths:
    usual = USUAL_THINKING_ANSWER if thinks(plan.chat) else USUAL_ANSWER
    answer = min(usual, plan.max_new_tokens, plan.max_length)
    return Lengths(min(USUAL_PROMPT, answer / 2), answer)
