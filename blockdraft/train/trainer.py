"""The trainer, from top to bottom: build or resume, loop, step, validate.

It is the same on one process or many and under any back end. All ranks make the same calls.

A run resumes from a checkpoint: the student's weights and aids, the optimizers' state and the
`TrainState`. A step's batch, anchors and learning rate follow from the seed and its number.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import ceil
from statistics import fmean
from typing import Protocol

import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from blockdraft import ranks
from blockdraft.budget import Budget, Pace
from blockdraft.config import DEFAULT_LENGTH, INIT_LEARNING_RATE_FACTOR
from blockdraft.console import note, progress
from blockdraft.data.batches import (
    Anchored,
    Batch,
    collate,
    draw_step,
    fetch,
    micro_batches,
    wanted_by,
)
from blockdraft.data.capture.base import ServerFault
from blockdraft.data.domains import HeldOut, Mixture
from blockdraft.data.features import Features
from blockdraft.data.packing import Packer, PackShape, pack
from blockdraft.data.shards import Sample, longest_length
from blockdraft.draft.attention import has_flex_backward
from blockdraft.draft.network import Draft
from blockdraft.errors import InputError
from blockdraft.eval.replay import replay
from blockdraft.files import digest
from blockdraft.quant.health import OverflowStatistics, quantized_layers, watching
from blockdraft.ranks import full_tensor
from blockdraft.train import checkpoint
from blockdraft.train.alarms import Alarms, diagnose
from blockdraft.train.backends import make_backend
from blockdraft.train.checkpoint import Checkpoint
from blockdraft.train.compilation import Compilation
from blockdraft.train.initialization import initialize
from blockdraft.train.launch import Launch
from blockdraft.train.loss import total_weight
from blockdraft.train.optimizer import DECAY_SHARE, learning_rate_factor, make_optimizers
from blockdraft.train.precision import QuantPlan
from blockdraft.train.signals import deferred_stop
from blockdraft.train.state import TrainState
from blockdraft.train.student import Student
from blockdraft.train.tracking import StepMetrics

CLIP_NORM = 1.0
MOST_SKIPPED = 10  # steps in a row
OVERFLOW_EVERY = 25  # steps between counts of the values that quantization loses
VALIDATED_STRETCHES = 64  # runs of consecutive anchors, in each domain
STRETCH_SHIFT = 37  # from one answer to the next, so that stretches lie all over the answers
VALIDATION_NOISE = 0.02  # by which the last step may trail the best and still win
SETTLE_AT = 0.9 * (1 - DECAY_SHARE)  # of the budget: just before the learning rate starts to fall


@dataclass(frozen=True)
class Execution:
    """How the steps are computed. Any of it may change when a run continues."""

    micro_batch: int = 4
    in_bf16: bool = False
    recompute: bool = False  # activation checkpointing
    quantization: QuantPlan = field(default_factory=QuantPlan)
    unquantized_finish: float = 0.0  # the share of the steps, at the end
    launch: Launch = field(default_factory=Launch)
    accelerator: Accelerator | None = None
    packed: bool = False  # sequences end to end in a few shapes, or else a padded row for each
    compiled: bool = False  # which needs `packed`

    def sequences_per_pass(self, global_batch: int) -> int:
        return min(self.micro_batch, ceil(global_batch / ranks.count()))


class Outputs(Protocol):
    """Where training leaves its results. All ranks call each method.

    A save copies its tensors, and may return before they are on disk.
    """

    checkpoint_every: int
    checkpoint_minutes: float

    def log(self, state: TrainState, metrics: StepMetrics) -> None: ...

    def has_draft(self) -> bool: ...

    def load_draft(self) -> Draft: ...

    def save_draft(
        self, state: TrainState, student: Student, weights: dict[str, Tensor]
    ) -> None: ...

    def save_checkpoint(self, state: TrainState, tensors: dict[str, Tensor]) -> None: ...

    def poll(self) -> None:
        """Between steps: move the saves on, and raise the error of one that failed."""

    def wait(self) -> None:
        """Until every save is on disk."""


class Trainer:
    def __init__(
        self,
        state: TrainState,
        features: Features,
        samples: Sequence[Sample],
        execution: Execution,
        start: Checkpoint | Draft | None = None,
        max_length: int = DEFAULT_LENGTH,
    ) -> None:
        """Continue a checkpoint, adapt a draft, or start anew. `samples` calibrate a start."""
        self.state = state
        self.features = features
        self.execution = execution
        self.recipe = state.setup.recipe
        self.guesses = state.setup.config.guesses
        self.device = features.target.device

        torch.manual_seed(self.recipe.seed)
        self.student = Student(
            state.setup.config,
            features.target,
            self.recipe.loss_vocabulary,
            execution.in_bf16,
            self.recipe.feature_loss,
            self.recipe.slot_decay,
        )
        self.student.draft.recompute = execution.recompute
        execution.quantization.apply(self.student.draft)
        self.quantized = quantized_layers(self.student.draft)
        if isinstance(start, Checkpoint):
            start.restore_student(self.student)
        else:
            share = self.recipe.recency_share
            initialize(self.student, samples, features, start, share, max_length)

        config = state.setup.config
        self.packer: Packer | None = None
        if execution.packed:
            sequences = execution.sequences_per_pass(self.recipe.global_batch)
            longest = longest_length(samples)
            self.packer = Packer.of(sequences, self.recipe.anchors, config.block_size, longest)
        self.compilation: Compilation | None = None
        if execution.compiled:
            self.student.draft.block_sparse = has_flex_backward(self.device, config.head_dim)
            self.compilation = Compilation(self.student)

        # The back end shards or wraps the student, and supplies the weights that optimizers step.
        accelerator = execution.accelerator or Accelerator(cpu=self.device.type == "cpu")
        self.backend = make_backend(self.student, accelerator, execution.launch)
        weights = self.backend.weights
        self.optimizers = make_optimizers(
            self.student, weights, self.recipe.learning_rate, self.recipe.weight_decay
        )
        if isinstance(start, Checkpoint):
            start.restore_optimizers(weights, self.optimizers)

    def train(
        self, data: Mixture, held_out: list[HeldOut], outputs: Outputs, budget: Budget
    ) -> None:
        """Step until the goal. If its count is open, the pace so far settles it."""
        state = self.state
        budget = budget.less(state.seconds)
        if state.step == 0 and state.setup.init:  # the draft to beat
            self._keep_if_best(held_out, outputs)
            state.initial_lengths = state.best_lengths
        if state.unvalidated is not None:
            metrics = StepMetrics(**state.unvalidated)
            self._validate_step(metrics, held_out, outputs)
            outputs.log(state, metrics)
            self._save_checkpoint(outputs)
        if state.step > 0 and not outputs.has_draft():
            note(f"The draft is missing or damaged, so it is made again from step {state.step:,}.")
            state.best = None
            self._keep_if_best(held_out, outputs, is_missing=True)
            self._save_checkpoint(outputs)
        if state.first_step > 0 and not state.initial_lengths:
            self._validate_saved_draft(held_out, outputs)
        if state.round_steps > 0:  # a budget that is only a little larger settles at once
            self._settle_goal(state.seconds / state.round_steps, budget)

        pace = Pace()
        earlier_seconds = state.seconds
        begun = time.monotonic()
        saved_at = begun
        alarms = Alarms()
        skipped = 0
        with (
            progress("Training") as show,
            deferred_stop() as stop_requests,
            self._fetching_ahead(data, outputs, stop_requests),
        ):
            while not state.goal.is_reached(state.step):
                metrics = self.step(data)
                spent = time.monotonic() - begun
                state.seconds = earlier_seconds + spent
                pace.add(spent)
                has_settled = self._settle_goal(pace.step_seconds, budget)

                is_last = state.step == state.goal.count
                is_due = is_last or state.step % outputs.checkpoint_every == 0
                if is_due:
                    self._validate_step(metrics, held_out, outputs)
                outputs.log(state, metrics)
                for warning in alarms.warnings(metrics.loss, metrics.health):
                    note(f"Warning: at step {state.step}, {warning}")

                skipped = skipped + 1 if metrics.loss is None else 0
                if skipped:
                    self._warn_or_give_up(skipped, data)

                outputs.poll()
                is_late = time.monotonic() - saved_at > 60 * outputs.checkpoint_minutes
                is_late, is_stopping = self._on_any_rank(is_late, bool(stop_requests))
                if is_due or has_settled or is_late or is_stopping:
                    self._save_step(outputs, is_validated=is_due)
                    saved_at = time.monotonic()
                if is_stopping:
                    outputs.wait()
                    note(f"Saved step {state.step:,}.")
                    raise KeyboardInterrupt

                share = budget.share_after(spent)
                if state.goal.count is not None:
                    share = pace.share_done(state.goal.count - state.step)
                show(share, f"step {state.step}, loss {metrics.loss or 0:.3f}")
            outputs.wait()

    def step(self, data: Mixture) -> StepMetrics:
        """One update. If its loss or gradient is not finite, no rank changes anything."""
        state = self.state
        begun = time.perf_counter()
        drawn = self.draw(data, state.step)

        statistics = self._set_precision()
        if statistics is None:
            loss, reached = self.gradients(drawn)
        else:
            with watching(self.quantized, statistics):
                loss, reached = self.gradients(drawn)

        norm = full_tensor(clip_grad_norm_(self.backend.weights.values(), CLIP_NORM))
        factor = learning_rate_factor(state.round_steps, state.round_goal)
        if state.round > 1:  # as when adapting: larger steps make a trained draft forget
            factor *= INIT_LEARNING_RATE_FACTOR
        learning_rate = self.recipe.learning_rate * factor
        is_finite = bool(norm.isfinite() & loss.isfinite())
        if is_finite:
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * group.get("factor", 1.0)
                optimizer.step()
        self.backend.finish_step()
        state.step += 1

        blocks, *by_position = reached.tolist()
        return StepMetrics(
            loss=float(loss) if is_finite else None,
            gradient_norm=float(norm) if is_finite else None,
            learning_rate=learning_rate,
            acceptance_by_position=[count / max(1, blocks) for count in by_position],
            health=statistics.shares() if statistics else {},
            tokens=sum(int(item.anchors[-1]) + 1 for item in drawn if len(item.anchors)),
            seconds=time.perf_counter() - begun,
        )

    def gradients(self, drawn: list[Anchored]) -> tuple[Tensor, Tensor]:
        """Accumulate the gradient of a global batch's mean loss.

        Returns that loss, and how many blocks got their first 0, 1, 2 and more guesses right.
        """
        # Every rank draws the whole batch, so it knows the divisor without asking the others.
        divisor = total_weight(drawn, self.student.slot_weights) or 1
        groups = self._passes(drawn)
        return self.accumulate(map(self.training_batch, groups), len(groups), divisor)

    def accumulate(
        self, batches: Iterator[Batch], count: int, divisor: float
    ) -> tuple[Tensor, Tensor]:
        """`gradients`, over this rank's micro-batches. The host never waits for the device here."""
        mean_loss = torch.zeros(1, device=self.device)
        reached = torch.zeros(1 + self.guesses, device=self.device)
        thresholds = torch.arange(1 + self.guesses, device=self.device)
        for number in range(1, count + 1):
            batch = next(batches)
            with self.backend.accumulating(is_last=number == count), self._compiled():
                loss, right = self.backend.model(batch)
                self.backend.backward(loss * (ranks.count() / divisor))  # ranks are averaged
            mean_loss += loss.detach() / divisor
            is_block = batch.trained[..., :1]
            reached += ((right[..., None] >= thresholds) & is_block).sum(dim=(0, 1))
            del batch  # or its features would stay while the target makes the next
        self.backend.collect()
        totals = ranks.total(torch.cat([mean_loss, reached]))
        return totals[0], totals[1:]

    @torch.no_grad()
    def validate(self, samples: Sequence[Sample], draft: Draft | None = None) -> float | None:
        """The greedy acceptance length, replayed over fixed stretches of the answers.

        It is the student's, unless another draft is given.
        """
        target = self.features.target
        width = max(2 * self.recipe.anchors, 32)
        stretches = []
        for number, sample in enumerate(samples):
            usable = Anchored.everywhere(sample).anchors
            length = width * max(1, VALIDATED_STRETCHES // len(samples))
            offset = STRETCH_SHIFT * number % max(1, len(usable) - length + 1)
            anchors = usable[offset : offset + length]
            stretches += [Anchored(sample, part) for part in anchors.split(width)]

        totals = torch.zeros(2, dtype=torch.long, device=self.device)
        groups = self._micro_batches(stretches)
        with self.features.ahead(wanted_by(groups, self.guesses)):
            for items in groups:
                batch = self.collate(items)
                if draft is None:
                    produced = self.backend.model(batch, validate=True)
                else:
                    batch = batch._replace(features=batch.features.to(target.dtype))
                    produced = replay(draft, target, batch)
                totals += torch.stack([produced.sum(), produced.count_nonzero()])
        tokens, passes = ranks.total(totals).tolist()
        return tokens / passes if passes else None

    def draw(self, data: Mixture, step: int) -> list[Anchored]:
        recipe = self.recipe
        return draw_step(
            data, recipe.seed, step, recipe.global_batch, recipe.anchors, recipe.context_share
        )

    def collate(self, items: list[Anchored]) -> Batch:
        return collate(items, self.features, self.guesses, self.student.future_channels)

    def training_batch(self, items: list[Anchored], shape: PackShape | None = None) -> Batch:
        """Packed if this run packs, by default in the smallest shape that holds the items."""
        if self.packer is None:
            return self.collate(items)
        rows = fetch(items, self.features, self.guesses, self.student.future_channels)
        return pack(rows, shape or self.packer.shape_for(items), self.device)

    @contextmanager
    def _compiled(self) -> Iterator[None]:
        """Compiled code shows a watcher no operands. A watched pass runs eagerly, and recomputes
        its activations so that it needs no more memory than the others."""
        draft = self.student.draft
        if self.compilation is None:
            yield
        elif any(layer.watcher for layer in self.quantized.values()):
            draft.recompute = True
            yield
            draft.recompute = self.execution.recompute
        else:
            with self.compilation.active():
                yield

    @contextmanager
    def _fetching_ahead(
        self, data: Mixture, outputs: Outputs, stop_requests: list[float]
    ) -> Iterator[None]:
        """A server works on the coming steps. If it fails, the step that was reached is saved."""
        state = self.state
        first = state.step
        upcoming = wanted_by(self._passes_from(first, data), self.guesses)
        try:
            with self.features.ahead(upcoming, lambda: bool(stop_requests)):
                yield
        except ServerFault:
            if state.step > first:
                self._save_step(outputs, is_validated=False)
                outputs.wait()
                note(f"Saved step {state.step:,}.")
            if stop_requests:
                raise KeyboardInterrupt from None
            raise

    def _passes_from(self, step: int, data: Mixture) -> Iterator[list[Anchored]]:
        while not self.state.goal.is_reached(step):
            yield from self._passes(self.draw(data, step))
            step += 1

    def _passes(self, drawn: list[Anchored]) -> list[list[Anchored]]:
        """This rank's, in one step."""
        return self.packer.deal(drawn) if self.packer else self._micro_batches(drawn)

    def _micro_batches(self, items: list[Anchored]) -> list[list[Anchored]]:
        return micro_batches(items, self.execution.micro_batch)

    def _on_any_rank(self, *flags: bool) -> list[bool]:
        if ranks.count() == 1:
            return list(flags)
        counts = ranks.total(torch.tensor(flags, dtype=torch.long, device=self.device))
        return [count > 0 for count in counts.tolist()]

    def _set_precision(self) -> OverflowStatistics | None:
        """Switch quantized layers on or off for this step. Now and then, count what they lose."""
        step = self.state.step
        steps = self.state.round_goal
        share = 1 - self.execution.unquantized_finish
        is_on = steps is None or self.state.round_steps < steps * share
        for layer in self.quantized.values():
            layer.enabled = is_on
        if not (is_on and self.quantized):
            return None
        # Stochastic rounding draws from torch's generator, here and in both libraries.
        torch.manual_seed(int(digest(self.recipe.seed, step, ranks.rank())[:15], 16))
        if step % OVERFLOW_EVERY != 1:  # at step 0, the zero weights leave most gradients zero
            return None
        return OverflowStatistics(self.quantized, self.device)

    def _warn_or_give_up(self, skipped: int, data: Mixture) -> None:
        """After this many steps in a row that were not finite."""
        step = self.state.step
        note(f"Warning: step {step} is skipped, as its loss or gradient is not finite.")
        were_all_skipped = skipped == self.state.round_steps == self.state.round_goal
        if skipped == MOST_SKIPPED or were_all_skipped:
            groups = self._micro_batches(self.draw(data, step - 1))
            reason = diagnose(map(self.collate, groups), self.backend.weights, self.device)
            raise InputError(f"The last {skipped} steps were not finite. {reason}")

    def _settle_goal(self, step_seconds: float, budget: Budget) -> bool:
        """Turn the budget into a count of steps, once enough of it is spent. True if it did."""
        state = self.state
        if state.goal.count is not None:
            return False
        clocks = ranks.gather((state.seconds, step_seconds, budget.left()))
        spent, step_seconds, left = clocks[0]  # the main rank's decides for all
        if spent < SETTLE_AT * (spent + left):
            return False
        state.goal = replace(state.goal, count=state.step + max(0, int(left / step_seconds)))
        note(f"The budget allows {state.round_goal:,} steps.")
        return True

    def _validate_step(
        self, metrics: StepMetrics, held_out: list[HeldOut], outputs: Outputs
    ) -> None:
        """If a server fails meanwhile, the state says so, and a resumed run begins with this."""
        metrics.is_checkpoint = True
        self.state.unvalidated = asdict(metrics)
        metrics.validation = self._keep_if_best(held_out, outputs)
        self.state.unvalidated = None

    def _keep_if_best(
        self, held_out: list[HeldOut], outputs: Outputs, is_missing: bool = False
    ) -> float | None:
        """Validate, and save the draft unless an earlier one was better."""
        state = self.state
        lengths = [self.validate(domain.samples) for domain in held_out]
        mean = weighted_mean(lengths, held_out)

        state.latest = mean
        to_beat = state.best or 0
        if state.round > 1:  # a draft that may be in service gives way only to a better one
            is_kept = mean is not None and mean > to_beat
        else:
            if state.step == state.goal.count and state.best_step > 0:  # its learning rate fell
                to_beat *= 1 - VALIDATION_NOISE
            is_kept = mean is None or mean >= to_beat
        if is_kept or is_missing:
            state.best = mean
            state.best_step = state.step
            state.best_lengths = lengths
            self._save_draft(outputs)
        return mean

    def _validate_saved_draft(self, held_out: list[HeldOut], outputs: Outputs) -> None:
        """It is the one to beat in a later round, on that round's validation sets."""
        state = self.state
        draft = outputs.load_draft().to(self.device, self.features.target.dtype)
        state.initial_lengths = [self.validate(domain.samples, draft) for domain in held_out]
        state.best_lengths = state.initial_lengths
        state.best = weighted_mean(state.initial_lengths, held_out)

    def _save_draft(self, outputs: Outputs) -> None:
        outputs.save_draft(self.state, self.student, self.backend.weights)

    def _save_step(self, outputs: Outputs, is_validated: bool) -> None:
        # Without a draft, a resumed run would validate where this one does not.
        if self.state.best is None and not is_validated and self.state.round == 1:
            self._save_draft(outputs)
        self._save_checkpoint(outputs)

    def _save_checkpoint(self, outputs: Outputs) -> None:
        tensors = checkpoint.contents(self.student, self.backend.weights, self.optimizers)
        outputs.save_checkpoint(self.state, tensors)


def weighted_mean(lengths: list[float | None], held_out: list[HeldOut]) -> float | None:
    weights = [domain.weight for domain, each in zip(held_out, lengths, strict=True) if each]
    return fmean([each for each in lengths if each], weights) if weights else None
