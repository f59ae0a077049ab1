"""Steps until the count is reached, with their logs, checkpoints and the best draft."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

from blockdraft import ranks
from blockdraft.budget import Budget
from blockdraft.console import note, progress
from blockdraft.data.mixture import Mixture
from blockdraft.data.shards import Sample
from blockdraft.errors import InputError
from blockdraft.formats.card import Card
from blockdraft.formats.dflash import Origin, save_draft
from blockdraft.train import checkpoint
from blockdraft.train.alarms import Alarms
from blockdraft.train.checkpoint import TrainState
from blockdraft.train.optimizer import DECAY_SHARE
from blockdraft.train.signals import deferred_stop
from blockdraft.train.tracking import Log, peak_memory_gb
from blockdraft.train.trainer import Trainer

SETTLE_AT = 0.9 * (1 - DECAY_SHARE)  # of the budget: just before the rate starts to fall
VALIDATION_NOISE = 0.02  # by which the last step, with the rate fallen, may trail and still win
MOST_SKIPPED = 10  # steps in a row


@dataclass
class Loop:
    trainer: Trainer
    data: Mixture
    held_out: list[tuple[list[Sample], float]]  # each domain's answers, and its weight
    state: TrainState
    folder: Path
    origin: Origin
    card: Card
    checkpoint_every: int
    keep_checkpoints: int

    def run(self, budget: Budget, log: Log) -> None:
        """Train until `state.steps`. If that is open, the pace of the first steps settles it."""
        state = self.state
        first, earlier, skipped, alarms = state.step, state.seconds, 0, Alarms()
        budget = budget.less(earlier)
        if not state.step and state.settings.get("init"):  # the draft to beat
            self._keep_if_best()
            state.before = state.lengths
        if state.step and not ranks.on_main((self.folder / "draft/config.json").exists):
            state.best = None
            self._keep_if_best()
        begun = time.monotonic()
        if state.steps is None and state.step:  # a budget only a little larger settles at once
            self._settle(state.seconds / state.step, budget)
        with progress("Training") as show, deferred_stop() as stops:
            while state.steps is None or state.step < state.steps:
                figures = self._step()
                skipped = skipped + 1 if figures["loss"] is None else 0
                spent = time.monotonic() - begun
                state.seconds = earlier + spent
                settled = state.steps is None and self._settle(spent / (state.step - first), budget)
                is_due = state.step == state.steps or state.step % self.checkpoint_every == 0
                if is_due and (length := self._keep_if_best()) is not None:
                    figures["validation_acceptance_length"] = length
                if is_due or state.step % log.every == 0 or "health" in figures:
                    figures["seconds"] = round(state.seconds, 2)
                    self._write(partial(log.write, state.step, figures))
                for warning in alarms.warnings(figures):
                    note(f"Warning: at step {state.step}, {warning}")
                self._check_skipped(skipped, is_last=state.step == state.steps)
                stopping = ranks.anyone(bool(stops), self.trainer.device)
                if is_due or settled or stopping:
                    self._save_checkpoint()
                if stopping:
                    if state.best is None:
                        self._save_draft([])
                    note(f"Saved step {state.step:,}.")
                    raise KeyboardInterrupt
                share = spent / (spent + max(budget.left(), 1))
                if state.steps is not None:
                    share = (state.step - first) / (state.steps - first)
                show(share, f"step {state.step}, loss {figures['loss'] or 0:.3f}")

    def _step(self) -> dict[str, Any]:
        begun = time.perf_counter()
        figures = self.trainer.step(self.data, self.state.step, self.state.steps)
        self.state.step += 1
        figures["tokens_per_second"] = figures.pop("tokens") / (time.perf_counter() - begun)
        return figures | {"memory_gb": peak_memory_gb(self.trainer.device)}

    def _check_skipped(self, skipped: int, is_last: bool) -> None:
        step = self.state.step
        if skipped:
            note(f"Warning: step {step} is skipped, as its loss or gradient is not finite.")
        if skipped == MOST_SKIPPED or (is_last and skipped == step):
            reason = self.trainer.diagnose(self.data, step - 1)
            raise InputError(f"The last {skipped} steps were not finite. {reason}")

    def _settle(self, step_seconds: float, budget: Budget) -> bool:
        state = self.state
        clocks = ranks.gather((state.seconds, step_seconds, budget.left()))
        spent, step_seconds, left_seconds = clocks[0]  # the main rank's decides for all
        if spent >= SETTLE_AT * (spent + left_seconds):
            state.steps = state.step + max(0, int(left_seconds / step_seconds))
            note(f"The budget allows {state.steps:,} steps.")
        return state.steps is not None

    def _keep_if_best(self) -> float | None:
        """Validate, and save the draft unless an earlier one was better."""
        lengths = [self.trainer.validate(answers) for answers, _ in self.held_out]
        known = [(n, weight) for n, (_, weight) in zip(lengths, self.held_out, strict=True) if n]
        length = fmean(*zip(*known, strict=True)) if known else None
        state = self.state
        margin = VALIDATION_NOISE if state.step == state.steps and state.best_step else 0
        if length is None or length >= (1 - margin) * (state.best or 0):
            self._save_draft(lengths)
            state.best, state.best_step, state.lengths = length, state.step, lengths
        return length

    def _save_draft(self, lengths: list[float | None]) -> None:
        student, weights = self.trainer.student, checkpoint.on_main(self.trainer.backend.weights)

        def save() -> None:
            draft = student.folded(weights).to(student.target.dtype)
            save_draft(draft, self.origin, self.folder / "draft")
            data = [replace(d, validation=n) for d, n in zip_longest(self.card.data, lengths)]
            card = replace(self.card, steps=self.state.step, data=data)
            card.write(self.folder / "draft", draft.config)

        self._write(save)

    def _save_checkpoint(self) -> None:
        trainer, folder = self.trainer, self.folder / "checkpoints"
        tensors = checkpoint.contents(trainer.student, trainer.backend.weights, trainer.optimizers)
        self._write(partial(checkpoint.save, folder, self.state, tensors, self.keep_checkpoints))

    def _write(self, write: Callable[[], None]) -> None:
        try:
            ranks.on_main(write)
        except OSError as error:
            earlier = checkpoint.saved(self.folder / "checkpoints")
            rest = f"{earlier[-1]} is still usable" if earlier else "No checkpoint was saved yet"
            raise OSError(f"{error}. {rest}") from error
